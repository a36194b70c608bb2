"""A loopback file server that honours Range, and misbehaves on request."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Request(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        owner, self.name = self.server.owner, self.path.partition("?")[0]
        file = owner.folder / self.name.lstrip("/")
        self.content = file.read_bytes() if file.is_file() else None
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        self.start, self.is_probe = int(first), last == "0"
        owner.requests.append(self)
        with suppress(OSError):
            if not owner.fault(self):
                self.answer()

    def reply(self, status, body=b"", length=None, **headers):
        self.send_response(status)
        headers |= {} if length is False else {"Content_Length": length or len(body)}
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(body)
        return True

    def answer(self, cut_after=None):
        content = self.content
        if content is None:
            return self.reply(404)
        if "Range" not in self.headers:
            return self.reply(200, content)
        if self.start >= len(content):
            return self.reply(416, Content_Range=f"bytes */{len(content)}")
        body = content[self.start : 1 if self.is_probe else None]
        span = f"bytes {self.start}-{self.start + len(body) - 1}/{len(content)}"
        return self.reply(206, body[:cut_after], len(body), Content_Range=span)


class Server:
    def __init__(self, folder):
        self.folder, self.requests, self.fault = folder, [], lambda request: False
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Request)
        self._http.owner, self.url = self, f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
