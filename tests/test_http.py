"""One request against a server that is slow, down, behind a CDN or not there. Waits pass on a pretend clock."""

import socket
import ssl
import sys
import threading
from contextlib import suppress

import pytest
import requests
import urllib3

from replay.errors import NotFoundError, RefusedError, SourceError, UnansweredError
from replay.sources import deadline, retries
from replay.sources.http import Http
from replay.sources.retries import RetryPolicy, TransientError, retrying

DOCUMENT = b'{"epoch": 1}'
LIMIT = 10**7
URL = "http://127.0.0.1/a.json"
"""For attempts that send nothing."""


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(retries, "time", clock)
    monkeypatch.setattr(deadline, "time", clock)
    retries.hosts.clear()
    yield clock
    retries.hosts.clear()


@pytest.fixture
def server(tmp_path, serve, clock):
    (tmp_path / "a.json").write_bytes(DOCUMENT)
    server = serve(tmp_path)
    server.read = lambda link="/a.json", **how: Http(RetryPolicy()).read(server.url + link, LIMIT, **how)
    return server


@pytest.fixture
def slow_reads(monkeypatch, clock):
    """Each read of a socket takes 10 seconds, and gives at most so many bytes."""

    def limit_to(most):
        real = deadline._Reader.readinto

        def readinto(reader, buffer):
            received = real(reader, memoryview(buffer)[:most])
            clock.sleep(10)
            return received

        monkeypatch.setattr(deadline._Reader, "readinto", readinto)

    return limit_to


def lasting_error(read, words):
    with pytest.raises(SourceError, match=words) as raised:
        read()
    assert type(raised.value) in (SourceError, UnansweredError)


@pytest.mark.parametrize(
    ("opening", "drip"),
    [
        (b"HTTP/1.1 200 OK\r\nX-Slow: ", b"a"),
        (b"", b"HTTP/1.1 100 Continue\r\n\r\n"),
        (b"HTTP/1.1 200 OK\r\n\r\n[", b"1"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", b"0"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n", b"Trailer: a\r\n"),
    ],
    ids=["headers", "interim replies", "body", "chunk size", "trailers"],
)
def test_no_part_of_a_reply_can_drip_for_ever(server, clock, slow_reads, opening, drip):
    slow_reads(64)
    server.fault = lambda request: request.wfile.write(opening + drip * 2000)
    lasting_error(server.read, r"in time|stalled")
    assert len(server.requests) == 3
    assert clock.now < 3 * 2 * RetryPolicy().timeout, "each attempt has one timeout for headers and one for a stall"


def test_a_long_transfer_that_makes_progress_is_not_cut(server, clock, slow_reads):
    slow_reads(20_000)
    server.fault = lambda request: request.reply(200, b"[" + b"1," * 10**6 + b"1]")
    assert (len(server.read()), len(server.requests)) == (2 * 10**6 + 3, 1)
    assert clock.now > 1000


def test_a_long_transfer_that_is_cut_is_tried_again(server, clock, slow_reads):
    slow_reads(20_000)
    server.fault = lambda request: len(server.requests) == 1 and request.reply(200, b"[" * 10**6, length=10**6 + 1)
    assert server.read() == DOCUMENT
    assert clock.now > RetryPolicy().outage


@pytest.mark.parametrize("status", [429, 503, 522])
def test_an_outage_of_a_minute_is_outlasted_and_announced(server, clock, caplog, status):
    server.fault = lambda request: clock.now < 60 and request.reply(status, Retry_After=1)
    assert server.read("/a.json?Signature=secret") == DOCUMENT
    assert caplog.messages == [f"{server.url}/a.json: the server answered HTTP {status}; trying again for about 65 s"]


def test_refused_connections_are_tried_for_a_minute_but_not_in_silence(clock, caplog):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        lasting_error(lambda: Http().read(f"http://127.0.0.1:{unheard.getsockname()[1]}/a", LIMIT), "could not connect")
    assert clock.now > 60
    assert "trying again" in caplog.text


@pytest.mark.parametrize(("attempt_seconds", "some_links_answer"), [(0, False), (30, False), (0, True)])
def test_hundreds_of_dead_links_do_not_each_cost_the_wait(clock, attempt_seconds, some_links_answer):
    def fail():
        clock.sleep(attempt_seconds)
        raise TransientError("down")

    for _ in range(200):
        lasting_error(lambda: retrying(URL, fail, RetryPolicy()), "try again later")
        if some_links_answer:
            assert retrying(URL, lambda: "served", RetryPolicy()) == "served"
    assert clock.now < 240
    clock.sleep(retries.REST_SECONDS)
    assert retrying(URL, lambda: "back", RetryPolicy()) == "back"


def test_a_host_that_answers_again_wins_back_our_patience(server, clock):
    server.fault = lambda request: request.reply(503)
    lasting_error(server.read, "HTTP 503")
    server.fault = lambda request: False
    assert server.read() == DOCUMENT
    back_at = clock.now + 60
    server.fault = lambda request: clock.now < back_at and request.reply(503)
    assert server.read() == DOCUMENT


@pytest.mark.parametrize(
    ("fault", "words", "attempts"),
    [
        (socket.gaierror(socket.EAI_NONAME, "unknown"), "host name was not found", retries.BRIEF_ATTEMPTS),
        (ssl.SSLCertVerificationError("self-signed"), "certificate was not accepted", 1),
    ],
)
def test_a_plainly_wrong_address_is_soon_refused(clock, monkeypatch, fault, words, attempts):
    tried = []

    def fail(*_, **__):
        tried.append(fault)
        raise fault

    if isinstance(fault, ssl.SSLError):
        monkeypatch.setattr(urllib3.connection.HTTPSConnection, "connect", fail)
    else:
        monkeypatch.setattr(socket, "getaddrinfo", fail)
    lasting_error(lambda: Http().read("https://127.0.0.1/a.json", LIMIT), words)
    assert len(tried) == attempts


def test_a_cut_handshake_is_retried_and_not_blamed_on_the_certificate(clock):
    accepted = []

    def hang_up(listener):
        with suppress(OSError):
            for _ in range(2):
                with listener.accept()[0] as connection:
                    accepted.append(connection.recv(2**16))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=hang_up, args=(listener,), daemon=True).start()
        url = f"https://127.0.0.1:{listener.getsockname()[1]}/a.json"
        lasting_error(lambda: Http(RetryPolicy(attempts=2)).read(url, LIMIT), "cut during the TLS handshake")
    assert len(accepted) == 2


def test_ten_redirects_are_followed_and_no_more(server):
    def hop(request):
        left = int(request.path.partition("=")[2])
        return left and request.reply(302, Location=f"/a.json?left={left - 1}")

    server.fault = hop
    assert server.read("/a.json?left=10") == DOCUMENT
    lasting_error(lambda: server.read("/a.json?left=11"), "over 10 redirects")


@pytest.mark.parametrize("page", [b"", b"<html>Busy</html>", b"upstream connect error", b'{"error": "rate limited"}'])
def test_an_error_page_is_retried_briefly_and_never_returned(server, clock, page):
    server.fault = lambda request: len(server.requests) < 3 and request.reply(200, page)
    assert server.read() == DOCUMENT
    server.fault = lambda request: request.reply(200, page)
    lasting_error(server.read, "error page")
    assert clock.now < 10


@pytest.mark.parametrize(
    ("status", "body", "headers"),
    [
        (403, b"", {"cf_mitigated": "challenge"}),
        (404, b"", {"cf_mitigated": "challenge"}),
        (403, b"\n<!DOCTYPE html><title>Just a moment</title>", {}),
        (401, b"Sign in", {"Content_Type": "text/html"}),
        (403, b"error code: 1020", {}),
    ],
)
def test_a_challenge_is_not_an_absence(server, status, body, headers):
    server.fault = lambda request: request.reply(status, body, **headers)
    lasting_error(server.read, "challenge")
    assert len(server.requests) > 1


@pytest.mark.parametrize("body", [b"", b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>'])
def test_a_buckets_own_refusal_is_final(server, body):
    server.fault = lambda request: request.reply(403, body, Content_Type="text/html")
    with pytest.raises(RefusedError):
        server.read()
    assert len(server.requests) == 1


def test_a_400_is_not_an_absence(server):
    server.fault = lambda request: request.reply(400)
    with pytest.raises(SourceError) as raised:
        server.read()
    assert not isinstance(raised.value, NotFoundError)


def test_a_fresh_read_passes_caches_but_leaves_a_signed_link_whole(server):
    for link in ("/a.json", "/a.json", "/a.json?Signature=x"):
        server.read(link, fresh=True)
    paths = [request.path for request in server.requests]
    assert (len(set(paths)), paths[2]) == (3, "/a.json?Signature=x")
    assert {(each.headers["Cache-Control"], each.headers["Pragma"]) for each in server.requests} == {("no-cache",) * 2}


def test_a_fresh_read_of_a_server_that_redirects_to_drop_the_query(server):
    server.fault = lambda request: "?" in request.path and request.reply(301, Location=request.name)
    assert server.read(fresh=True) == DOCUMENT


def test_netrc_is_not_sent_but_a_password_in_the_address_is(server, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    server.read()
    Http().read(server.url.replace("://", "://a:b@") + "/a.json", LIMIT)
    assert [request.headers["Authorization"] for request in server.requests] == [None, "Basic YTpi"]


@pytest.mark.skipif("socks" in sys.modules, reason="PySocks is installed")
def test_a_socks_proxy_names_what_it_needs(server, monkeypatch):
    proxies = {"http": server.url.replace("http", "socks5")}
    monkeypatch.setattr(requests.sessions, "get_environ_proxies", lambda *_, **__: proxies)
    lasting_error(server.read, r"requests\[socks\]")
