"""An S3 server on the loopback address, and a proxy in front of it that fails on cue."""

import contextlib
import http.client
import os
import shutil
import socket
import struct
import subprocess
import time
import uuid
from pathlib import Path
from urllib.parse import unquote, urlsplit

import botocore.session
import obstore
import zarr
from obstore.store import S3Store

from tests.support.servers.web import LoopbackServer, QuietHandler

ACCESS_KEY, SECRET_KEY, REGION = "testing", "testing-secret", "us-east-1"
MISHAPS = ("reset", "lose answer", "reset answer", "short", "stall")
"""All but the first befall a request that the server has carried out."""


def find_server():
    return shutil.which("minio") or shutil.which("moto_server")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running_server(folder):
    """MinIO, or else moto. Gives its URL."""
    program, port = find_server(), free_port()
    if Path(program).name == "minio":
        addresses = [f"--address=127.0.0.1:{port}", f"--console-address=127.0.0.1:{free_port()}"]
        command = [
            program,
            "server",
            "--quiet",
            *addresses,
            f"--certs-dir={folder}/certs",
            f"{folder}/data",
        ]
    else:
        command = [program, "-H", "127.0.0.1", "-p", str(port)]
    settings = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, env=os.environ | settings, stdout=quiet, stderr=quiet) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            _wait_until_ready(url)
            yield url
        finally:
            server.kill()


def _wait_until_ready(url):
    deadline = time.monotonic() + 60
    while True:
        try:
            return client_for(url).list_buckets()
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.1)


def client_for(endpoint):
    return botocore.session.Session().create_client(
        "s3",
        REGION,
        endpoint_url=endpoint,
        aws_access_key_id=ACCESS_KEY,
        aws_secret_access_key=SECRET_KEY,
    )


def objects_in(endpoint, bucket_name, prefix=None, **client_options):
    return S3Store(
        bucket_name,
        prefix=prefix,
        endpoint=endpoint,
        region=REGION,
        access_key_id=ACCESS_KEY,
        secret_access_key=SECRET_KEY,
        client_options={"allow_http": True, **client_options},
    )


class Bucket:
    def __init__(self, endpoint, name=None):
        self.endpoint = endpoint
        self.name = name or uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        self.options = f"endpoint={endpoint},region={REGION}"
        self.client = client_for(endpoint)
        self.client.create_bucket(Bucket=self.name)

    def objects(self, prefix=None):
        return objects_in(self.endpoint, self.name, prefix)

    def zarr_store(self, prefix=None):
        """MinIO hangs up after a failed condition, which would cut off zarr-python's next write."""
        objects = objects_in(self.endpoint, self.name, prefix, pool_max_idle_per_host="0")
        return zarr.storage.ObjectStore(objects)

    def upload(self, folder, prefix=None):
        objects = self.objects(prefix)
        for path in Path(folder).rglob("*"):
            if path.is_file():
                obstore.put(objects, str(path.relative_to(folder)), path.read_bytes())

    def keys(self):
        return sorted(meta["path"] for meta in obstore.list(self.objects()).collect())

    def vanish(self):
        obstore.delete(self.objects(), self.keys())
        self.client.delete_bucket(Bucket=self.name)


class FaultyProxy(LoopbackServer):
    def __init__(self, endpoint):
        self.upstream = urlsplit(endpoint).netloc
        self.fault = lambda method, key: None
        """Gives a status or one of `MISHAPS` for a request that should fail. May also just wait."""
        self.requests = []
        """(method, key)"""
        self.in_flight = set()
        super().__init__(_ProxyHandler)

    def wait_until_idle(self):
        """Until a dead client's last requests have been answered."""
        seen = None
        while self.in_flight or seen != len(self.requests):
            seen = len(self.requests)
            time.sleep(0.05)


class _ProxyHandler(QuietHandler):
    def do_GET(self):
        self.server.in_flight.add(self)
        try:
            self._forward()
        finally:
            self.server.in_flight.discard(self)

    def _forward(self):
        key = unquote(urlsplit(self.path).path).lstrip("/").partition("/")[2]
        length = int(self.headers["Content-Length"] or 0)
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionError
        self.server.requests.append((self.command, key))
        fault = self.server.fault(self.command, key)
        if isinstance(fault, int):
            return self.answer(fault)
        if fault == "reset":
            return self._reset()
        headers = dict(self.headers)
        with contextlib.closing(
            http.client.HTTPConnection(self.server.upstream, timeout=60)
        ) as link:
            link.request(self.command, self.path, body, headers)
            response = link.getresponse()
            content = response.read()
        if fault == "lose answer":
            return self.answer(500)
        if fault == "reset answer":
            return self._reset()
        dropped = ("content-length", "transfer-encoding", "date", "server")
        kept = [
            (name, value) for name, value in response.getheaders() if name.lower() not in dropped
        ]
        length = response.getheader("Content-Length") if self.command == "HEAD" else None
        if fault not in ("short", "stall"):
            return self.answer(response.status, content, kept, length)
        self.close_connection = True
        if content:
            self.answer(response.status, content[: len(content) // 2], kept, len(content))
        if fault == "stall":
            self.connection.recv(1)  # until the client hangs up
        return None

    def _reset(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET
