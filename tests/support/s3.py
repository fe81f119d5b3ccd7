"""A real S3 server, SeaweedFS, which listens on loopback and contacts nothing outside."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import pytest

from support.standin import wait_for

needs_s3 = pytest.mark.skipif(
    not ((shutil.which("weed") and find_spec("obstore")) or os.getenv("CI")),
    reason="needs SeaweedFS's weed, and obstore",
)
BUCKET = "models"


class S3:
    """`env` has all that a client needs, so that it looks nowhere else for credentials."""

    def __init__(self, folder):
        key, secret = secrets.token_hex(8), secrets.token_hex(16)
        user = {"name": "tests", "credentials": [{"accessKey": key, "secretKey": secret}]}
        (config := folder / "s3.json").write_text(
            json.dumps({"identities": [user | {"actions": ["Admin", "Read", "Write", "List"]}]})
        )
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        with ExitStack() as stack:
            free = (stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names)
            ports = {name: each.getsockname()[1] for name, each in zip(names, free, strict=True)}
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "filer.localSocket": folder / "filer.sock",
            "s3.localSocket": folder / "s3.sock",
            "s3.port.iceberg": 0,
            "s3.config": config,
        }
        self.port = ports["s3.port"]
        self.env = {
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}",
            "NO_PROXY": "127.0.0.1",
        }
        with (folder / "log").open("w") as log:
            self.popen = subprocess.Popen(
                [shutil.which("weed"), "server", "-s3", *(f"-{k}={v}" for k, v in flags.items())],
                env={"HOME": str(folder), "TMPDIR": str(folder)},
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        try:
            wait_for(lambda: self.popen.poll() is not None or self._is_ready(), 90)
            assert self.popen.poll() is None, (folder / "log").read_text()[-2000:]
        except BaseException:
            self.close()
            raise

    def bucket(self, prefix=None):
        """Return obstore's view of the bucket, for a test to look at it or to damage it."""
        from obstore.store import S3Store

        settings = {name.lower(): text for name, text in self.env.items() if name[:4] == "AWS_"}
        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store(BUCKET, prefix=prefix, config=settings, **options)

    def _is_ready(self):
        from obstore.exceptions import BaseError

        with suppress(BaseError, OSError):
            self.bucket().put("ready", b"." * 9999)  # which also makes the bucket
            return True
        threading.Event().wait(0.1)

    def close(self):
        self.popen.kill()
        self.popen.wait()


class Relay:
    """Stands between a client and the server, and loses the connection after `budget` bytes.

    It then calls `on_loss`. Unless it `recovers`, it takes no further connection.
    """

    def __init__(self, s3, budget, on_loss=lambda: None, recovers=False):
        self._s3, self._left, self._on_loss, self._recovers = s3, budget, on_loss, recovers
        self._listener, self._lines = socket.create_server(("127.0.0.1", 0)), []
        self._lock, self.is_lost = threading.Lock(), False
        address = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self.env = s3.env | {"AWS_ENDPOINT_URL": address}
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                ends = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._s3.port)),
                )
                self._lines += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._carry, args=pair, daemon=True).start()

    def _carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                with self._lock:
                    self._left -= len(data)
                    if self._left < 0 and not self.is_lost:
                        self.is_lost = True
                        self._on_loss()
                        self._cut(self._lines if self._recovers else [self._listener, *self._lines])
                target.sendall(data)
        self._cut([source, target])

    def _cut(self, sockets):
        for each in [*sockets]:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._cut(everything := [self._listener, *self._lines])
        for each in everything:
            each.close()
