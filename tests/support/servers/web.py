"""A web server for a folder, which counts requests and fails on cue.

It runs in threads of the test process. A page fault holds the GIL, so a test must map files of
such a mount from another process.
"""

import contextlib
import re
import threading
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

METADATA = re.compile(r"(^|/)(zarr\.json|\.z[a-z]+|attributes\.json|info)$")


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up on us all the time."""


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", headers=(), length=None):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.send_header("Content-Length", len(body) if length is None else length)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class WebServer(LoopbackServer):
    def __init__(self, root):
        self.root = Path(root)
        self.fault = lambda key: None
        """Gives a status, "stall" or "short" for a key that should fail."""
        self.delay = 0
        self.supports_ranges = True
        self.validators = {"ETag", "Last-Modified"}
        self.longest_range = 1 << 62
        self.requests = []
        """(method, key, Range header, bytes sent)"""
        super().__init__(_FileHandler)

    def chunk_requests(self):
        """How often each key other than metadata was asked for with GET."""
        keys = (key for method, key, _, _ in list(self.requests) if method == "GET")
        return Counter(key for key in keys if key and not METADATA.search(key))


class _FileHandler(QuietHandler):
    def do_GET(self):
        server = self.server
        key = unquote(urlsplit(self.path).path).lstrip("/")
        wanted = self.headers["Range"] if server.supports_ranges else None
        fault = server.fault(key)
        status, body, headers = (
            (fault, b"", {}) if isinstance(fault, int) else self._find(key, wanted)
        )
        server.requests.append((self.command, key, wanted, len(body) * (self.command == "GET")))
        server.closing.wait(120 if fault == "stall" else server.delay)
        if fault in ("stall", "short"):
            self.close_connection = True
            self.answer(status, body[: len(body) // 2], headers, len(body))
        else:
            self.answer(status, body, headers)

    do_HEAD = do_GET

    def _find(self, key, wanted):
        path = self.server.root / key
        with contextlib.suppress(OSError), path.open("rb") as file:
            stat = path.stat()
            headers = {
                "ETag": f'"{stat.st_ino}-{stat.st_mtime_ns}"',
                "Last-Modified": formatdate(stat.st_mtime, usegmt=True),
            }
            headers = {name: headers[name] for name in self.server.validators}
            if not wanted:  # HEAD needs only the length, and a file may be huge
                return 200, range(stat.st_size) if self.command == "HEAD" else file.read(), headers
            first, last = wanted.removeprefix("bytes=").split("-")
            start = int(first) if first else max(0, stat.st_size - int(last))
            stop = min(stat.st_size, int(last) + 1 if first and last else stat.st_size)
            stop = min(stop, start + self.server.longest_range)
            if start >= stop:
                return 416, b"", {}
            file.seek(start)
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
            return 206, file.read(stop - start), headers
        return 404, b"", {}
