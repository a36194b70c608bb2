"""A bad network ends in the right bytes or a clear error, and never in a damaged store."""

import os
import time

import pytest

import replay
from replay.engine.synthetic import write_shard
from replay.errors import HashMismatchError, InputError, SourceError
from replay.hashing import file_sha256
from replay.progress import Progress
from replay.sources.download import Remote, download_all
from replay.sources.http import Http
from replay.store import upkeep
from replay.store.store import Store
from tests.helpers import edit, turn_file

NAME = "model.safetensors"


@pytest.fixture
def download(tmp_path, serve):
    (folder := tmp_path / "served").mkdir()
    write_shard(folder / NAME, {"w": (200_000,)})
    server, sha, store = serve(folder), file_sha256(folder / NAME), Store()

    def fetch(*faults, then=lambda request: False, size=None, refresh=None):
        """Each fault answers one request, in order."""
        waiting = list(faults)
        server.fault = lambda request: (waiting.pop(0) if waiting else then)(request)
        try:
            download_all(
                [Remote(NAME, sha, f"{server.url}/{NAME}?Signature=secret", size, refresh)], Http(), store, Progress()
            )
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
    time.sleep(0.8)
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


def test_a_403_in_mid_download_takes_a_fresh_link(download):
    requests = download(
        cut, then=lambda r: "secret" in r.path and r.reply(403), refresh=lambda: f"{download.url}?Signature=new"
    )
    assert (requests[-1].path, requests[-1].start) == (f"/{NAME}?Signature=new", 100_000)


def test_a_429_is_waited_out(download, monkeypatch):
    monkeypatch.setattr(time, "sleep", (waits := []).append)
    download(lambda request: request.reply(429, Retry_After=7))
    assert waits == [7]


def test_a_stall_and_wrong_bytes_once_are_retried(download):
    assert len(download(stall, wrong)) == 3


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (stall, SourceError, "stalled"),
        (wrong, HashMismatchError, "SHA-256 expected"),
        (lambda request: request.reply(200, request.content[:-8] + os.urandom(8)), SourceError, "other bytes"),
        (endless, InputError, "past the file's end"),
        (lambda request: request.reply(302, Location=request.path), SourceError, "redirect loop"),
        (lambda request: request.reply(302, Location="file:///nowhere"), SourceError, "only http and https"),
        (lambda request: request.reply(403), SourceError, "expired"),
        (lambda request: request.reply(200, b"<!DOCTYPE html>Sign in"), InputError, "HTML page"),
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
