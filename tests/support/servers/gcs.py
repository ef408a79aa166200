"""Enough of Google Cloud Storage's XML API to test against, with its generation rules.

Every write makes a new generation. `x-goog-if-generation-match` must name the live one, or be 0
when there is none; otherwise the answer is 412. A gzipped object is inflated, and sent with no
length, unless the client accepts gzip.
"""

import gzip
import hashlib
import itertools
import threading
import time
from dataclasses import dataclass
from email.utils import formatdate
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support.servers.web import LoopbackServer, QuietHandler

_PAGE = 3


@dataclass
class Object:
    data: bytes
    generation: int
    written: float
    is_gzipped: bool = False

    @property
    def etag(self):
        return f'"{hashlib.md5(self.data).hexdigest()}"'


class GcsServer(LoopbackServer):
    def __init__(self):
        self.objects = {}
        """By `bucket/key`."""
        self.honours_conditions = True
        self.lock = threading.Lock()
        self._generations = itertools.count(1_700_000_000_000_000)
        super().__init__(_Handler)

    def put(self, path, data, is_gzipped=False):
        made = self.objects[path] = Object(data, next(self._generations), time.time(), is_gzipped)
        return made


class _Handler(QuietHandler):
    @property
    def name(self):
        return unquote(urlsplit(self.path).path).strip("/")

    def do_PUT(self):
        data = self.rfile.read(int(self.headers["Content-Length"]))
        wanted = self.headers["x-goog-if-generation-match"]
        with self.server.lock:
            live = self.server.objects.get(self.name)
            is_met = wanted is None or int(wanted) == (live.generation if live else 0)
            if not is_met and self.server.honours_conditions:
                return self.answer(412)
            made = self.server.put(self.name, data)
        return self.answer(200, headers=_headers(made))

    def do_DELETE(self):
        self.answer(204 if self.server.objects.pop(self.name, None) else 404)

    def do_GET(self):
        if "/" not in self.name:
            return self._list({k: v for k, (v,) in parse_qs(urlsplit(self.path).query).items()})
        if (found := self.server.objects.get(self.name)) is None:
            return self.answer(404)
        headers, size = _headers(found), len(found.data)
        if found.is_gzipped:
            if "gzip" in self.headers.get("Accept-Encoding", ""):
                return self.answer(200, found.data, {**headers, "Content-Encoding": "gzip"})
            self.close_connection = True
            return self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n" + gzip.decompress(found.data))
        if not self.headers["Range"]:
            return self.answer(200, found.data, headers)
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = slice(int(first), int(last) + 1) if first else slice(-int(last), None)
        start, stop, _ = part.indices(size)
        if start >= stop:
            return self.answer(416)
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        return self.answer(206, found.data[part], headers)

    do_HEAD = do_GET

    def _list(self, query):
        prefix, entries = query.get("prefix", ""), {}
        for path, found in list(self.server.objects.items()):
            if path.startswith(f"{self.name}/{prefix}"):
                name, slash, _ = path.removeprefix(f"{self.name}/{prefix}").partition("/")
                key = escape(prefix + name + slash)
                written = time.strftime("%FT%T.000Z", time.gmtime(found.written))
                entries[key] = (
                    f"<CommonPrefixes><Prefix>{key}</Prefix></CommonPrefixes>"
                    if slash
                    else f"<Contents><Key>{key}</Key><Generation>{found.generation}</Generation>"
                    f"<LastModified>{written}</LastModified><ETag>{found.etag}</ETag>"
                    f"<Size>{len(found.data)}</Size></Contents>"
                )
        start = int(query.get("continuation-token", 0))
        page = sorted(entries[key] for key in sorted(entries)[start : start + _PAGE])
        if start + _PAGE < len(entries):
            page.append(f"<NextContinuationToken>{start + _PAGE}</NextContinuationToken>")
        self.answer(200, f"<ListBucketResult>{''.join(page)}</ListBucketResult>".encode())


def _headers(found):
    return {
        "ETag": found.etag,
        "Last-Modified": formatdate(found.written, usegmt=True),
        "x-goog-generation": found.generation,
    }
