"""nginx, answering each request after 30 ms, as a cloud bucket does."""

import contextlib
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.saving import eventually

DELAY_SECONDS = 0.030

_CONFIGURATION = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 1000; }}
http {{
    access_log off;
    sendfile on;
    keepalive_requests 1000000;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port} backlog=2048;
        location / {{ echo_sleep {delay}; echo_exec @files; }}
        location @files {{ root "{folder}"; }}
    }}
}}
"""


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[str]:
    """Gives the URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as home:
        settings = _CONFIGURATION.format(port=port, delay=DELAY_SECONDS, folder=folder)
        Path(home, "nginx.conf").write_text(settings)
        command = ["/usr/sbin/nginx", "-p", home, "-c", "nginx.conf", "-e", "stderr"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
            try:
                eventually(lambda: _is_listening(port), seconds=10)
                yield f"http://127.0.0.1:{port}"
            finally:
                server.terminate()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
