"""A bad network ends in the right bytes or a clear error, and never in a damaged store."""

import gzip
import os
import time

import pytest

import replay
from replay.engine.synthetic import write_shard
from replay.errors import HashMismatchError, InputError, NotFoundError, SourceError
from replay.hashing import file_sha256, sha256
from replay.progress import Progress
from replay.sources.download import Remote, download_all, probed
from replay.sources.http import Http
from replay.sources.retries import RetryPolicy
from replay.store import upkeep
from replay.store.store import Store
from tests.helpers import edit, turn_file

NAME = "model.safetensors"
PAGES = {
    "empty": b"",
    "html": b"<html>\n" + b"busy " * 9000,
    "json": b'{\n"error": "busy"}',
    "text": b"error code: 1015",
}


@pytest.fixture
def download(tmp_path, serve):
    (folder := tmp_path / "served").mkdir()
    write_shard(folder / NAME, {"w": (200_000,)})
    server, sha, store = serve(folder), file_sha256(folder / NAME), Store()

    def fetch(*faults, then=lambda request: False, size=None, refresh=None, query="?Signature=secret", patience=None):
        """Each fault answers one request, in order."""
        waiting = list(faults)
        server.fault = lambda request: (waiting.pop(0) if waiting else then)(request)
        try:
            remote = Remote(NAME, sha, f"{server.url}/{NAME}{query}", size, refresh)
            download_all([remote], Http(patience), store, Progress())
        finally:
            assert upkeep.faults(store, Progress(), repair=False)[1] == []
        assert store.read(sha) == (folder / NAME).read_bytes()
        return server.requests

    fetch.part, fetch.content, fetch.url = (
        store.folder("partial") / sha,
        (folder / NAME).read_bytes(),
        f"{server.url}/{NAME}",
    )
    return fetch


def cut(request):
    return request.answer(cut_after=100_000)


def stall(request):
    request.answer(cut_after=10)
    request.rfile.read()
    return True


def endless(request):
    request.reply(200, request.content, length=False)
    while True:
        request.wfile.write(bytes(2**16))


def wrong(request):
    return request.reply(200, request.content[:-1] + b"?")


def test_a_cut_connection_is_resumed(download):
    requests = download(then=cut)
    assert [request.start for request in requests] == [0, 100_000, 200_000, 300_000, 400_000]
    assert requests[0].headers["User-Agent"] == f"grpo-replay/{replay.__version__}"


def test_range_ignored(download):
    assert len(download(cut, lambda request: request.reply(200, request.content))) == 2


@pytest.mark.parametrize("size_is_known", [True, False])
def test_a_200_that_carries_only_the_range(download, size_is_known):
    requests = download(
        cut, then=lambda r: r.reply(200, r.content[r.start :]), size=(size_is_known and len(download.content)) or None
    )
    assert len(requests) == (2 if size_is_known else 3)


def test_a_finished_part_needs_no_request_and_a_416_on_a_wrong_one_starts_again(download):
    download.part.write_bytes(bytes(len(download.content)))
    assert [request.start for request in download()] == [len(download.content), 0]
    Store().discard(download.part.name)
    download.part.write_bytes(download.content)
    assert len(download()) == 2


@pytest.mark.parametrize("status", [400, 401, 403])
def test_a_link_that_expires_in_mid_download_is_renewed(download, status):
    requests = download(
        cut, then=lambda r: "secret" in r.path and r.reply(status), refresh=lambda: f"{download.url}?Signature=new"
    )
    assert (requests[-1].path, requests[-1].start) == (f"/{NAME}?Signature=new", 100_000)


def test_a_429_is_waited_out(download, monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    download(lambda request: request.reply(429, Retry_After=7))
    assert waits == [7]


def test_a_stall_is_retried_and_in_the_end_named(download):
    with pytest.raises(SourceError, match="stalled"):
        download(then=stall, patience=RetryPolicy(attempts=2, timeout=0.3, backoff=0))
    assert download()[-1].start > 0


def test_wrong_bytes_in_a_cache_are_fetched_past_it(download):
    first, second = download(then=lambda request: "?" not in request.path and wrong(request), query="")
    assert (first.headers["Cache-Control"], second.headers["Cache-Control"]) == (None, "no-cache")


@pytest.mark.parametrize("status", [400, 403])
def test_a_link_that_expired_before_the_probe_is_renewed(tmp_path, serve, status):
    (tmp_path / "mining.json").write_text("{}")
    server = serve(tmp_path)
    server.fault = lambda request: request.path.endswith("old") and request.reply(status)
    url = f"{server.url}/mining.json?Signature="
    remote = probed(Remote("mining.json", "", url + "old", refresh=lambda: url + "new"), Http())
    assert (remote.url, remote.size) == (url + "new", 2)


@pytest.mark.parametrize("is_cut_first", [False, True])
def test_a_ranged_reply_in_gzip(download, is_cut_first):
    def packed(request):
        whole = gzip.compress(request.content, 1)
        span = f"bytes {request.start}-{len(whole) - 1}/{len(whole)}"
        return request.reply(206, whole[request.start :], Content_Range=span, Content_Encoding="gzip")

    assert download(*[cut] * is_cut_first, then=packed, size=len(download.content))[-1].start == 0


def test_an_error_page_does_not_cost_what_was_downloaded(download):
    requests = download(cut, lambda request: request.reply(200, b'{"error": "rate limited"}'))
    assert [request.start for request in requests] == [0, 100_000, 100_000]


@pytest.mark.parametrize("name", [NAME, "config.json", "merges.txt"])
@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_an_error_page_in_a_files_place_accuses_nobody(tmp_path, serve, name, page):
    server = serve(tmp_path)
    server.fault = lambda request: request.reply(200, page)
    with pytest.raises(SourceError, match="error page") as raised:
        download_all([Remote(name, sha256(b"the file"), f"{server.url}/{name}")], Http(), Store(), Progress())
    assert not isinstance(raised.value, NotFoundError)


def test_a_file_that_only_looks_like_an_error_page_is_kept(tmp_path, serve):
    (tmp_path / "README.md").write_bytes(text := b"<div>A model</div>")
    remote = probed(Remote("README.md", sha256(text), f"{serve(tmp_path).url}/README.md"), Http())
    download_all([remote], Http(), Store(), Progress())
    assert Store().read(remote.sha256) == text


def test_a_body_with_no_length_ends_at_the_probes_size(download):
    with pytest.raises(InputError, match="past the file's end"):
        download(then=endless, size=len(download.content))


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (wrong, HashMismatchError, "SHA-256 expected"),
        (lambda request: request.reply(200, request.content[:-8] + os.urandom(8)), SourceError, "other bytes"),
        (lambda request: request.reply(200, request.content[:9000], length=False), SourceError, "never whole"),
        (lambda request: request.reply(302, Location=request.path), SourceError, "redirect loop"),
        (lambda request: request.reply(302, Location="file:///nowhere"), SourceError, "only http and https"),
        (lambda request: request.reply(403), SourceError, "expired"),
        (lambda request: request.reply(200, b"version https://git-lfs.github.com/spec/v1"), InputError, "LFS pointer"),
    ],
)
def test_a_lasting_fault_is_a_clear_error(download, fault, error, words):
    with pytest.raises(error, match=words) as raised:
        download(then=fault)
    assert "secret" not in str(raised.value)


def test_an_expired_link_is_refreshed_through_the_signed_chain(cli, tmp_path, serve):
    from simulator.publisher import LIVELY, start

    run = start(tmp_path, "llama")
    run.publish(1, run.trainer(LIVELY, sizes=(4,)), green=False)
    run.folder(run.head).with_suffix(".json").unlink()
    run.sign_links(run.head, query="?Signature=old-secret")
    server = serve(run.site)

    def expire(request):
        if "old-secret" in request.path and not request.is_probe:
            run.sign_links(run.head, query="?Signature=new-secret")
            return request.reply(403)
        return False

    server.fault = expire
    ran = cli("turn", 1, "--source", server.url, "--json")
    assert (ran.code, ran.check("replay.loss")["status"]) == (0, "pass")
    assert "secret" not in ran.out + ran.err


@pytest.mark.parametrize(
    "link", ["file:///etc/hostname", "/../../outside.json", "//elsewhere/x.json", "/a\\..\\b.json"]
)
def test_a_link_cannot_lead_to_a_local_file(cli, site, serve, link):
    edit(turn_file(site, 1), "dispatch.selected.0.document.url", link)
    for source in (site, serve(site).url):
        cli("turn", 1, "--depth", "documents", "--source", source).assert_refused("refused")


def test_a_file_name_cannot_leave_its_folder(cli, site):
    edit(turn_file(site, 1), "candidate.files_sha256", {"../escape": "0" * 64})
    assert "not a plain file name" in cli("turn", 1, "--source", site, "--json").check("replay.inputs")["detail"]


def test_a_public_site_may_not_link_to_a_private_address(site, serve):
    server = serve(site)
    with pytest.raises(SourceError, match="private address"):
        Http(allow_local=False).read(f"{server.url}/mining.json", 10**6)
    assert server.requests == []


def test_an_endless_document_is_refused(site, serve):
    (server := serve(site)).fault = endless
    with pytest.raises(InputError, match="larger than the limit"):
        Http().read(f"{server.url}/mining.json", 10**6)
