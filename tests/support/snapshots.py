"""What the tests of stores and snapshots share."""

import functools
import json
import os
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ckptscope.checkpoint.host import procfs
from ckptscope.errors import Error
from ckptscope.snapshots.criu import program
from ckptscope.store import formats
from support.standin import CKPTSCOPE, wait_for

SERVER = [sys.executable, str(Path(__file__).with_name("serve.py"))]
TIED = [sys.executable, str(Path(__file__).with_name("tied_servers.py"))]


@functools.cache
def _why_no_criu():
    if os.getenv("CI"):  # where every test must run, and fail if it cannot
        return None
    try:
        works = subprocess.run([program.find(), "check"], capture_output=True).returncode == 0
    except Error as error:
        return str(error)
    return None if works else "CRIU does not work on this machine: see `criu check`"


needs_criu = pytest.mark.skipif(bool(_why_no_criu()), reason=str(_why_no_criu()))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def get(port, path=""):
    """Return the server's answer, or None if nothing listens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), opener.open(f"http://127.0.0.1:{port}{path}", timeout=30) as reply:
        return reply.read().decode()


class Server:
    """support/serve.py under `ckptscope run`, once it answers."""

    def __init__(self, world, *flags, shim=True, **options):
        self.port = free_port()
        under = [*CKPTSCOPE, "run", *flags, "--"] if shim else []
        self.popen = world.popen(
            [*under, *SERVER, self.port], **{"stderr": subprocess.DEVNULL, **options}
        )
        self.pid = self.popen.pid
        self.answer = wait_for(lambda: get(self.port))
        assert self.answer == f"token {self.port}\n"


class Tied:
    """One kind of support/tied_servers.py under `ckptscope run`, once it answers."""

    def __init__(self, world, kind, *arguments, **options):
        self.port = free_port()
        command = [*CKPTSCOPE, "run", "--direct", "--", *TIED, kind, self.port, *arguments]
        self.popen = world.popen(command, **options)
        self.pid = self.popen.pid
        wait_for(lambda: get(self.port, "/health") or self.popen.poll() is not None)
        assert self.popen.poll() is None


class Snapshots:
    """The `snapshot` command on one store. `close` kills the replicas that it started."""

    def __init__(self, world, folder):
        self.world, self.path, self.log = world, folder / "store", folder / "replica.log"
        self.parents = []
        world.env[program.VARIABLE] = os.environ.get(program.VARIABLE, "")

    def __call__(self, *words, **options):
        done = self.world.ckptscope("snapshot", *words, "--store", self.path, "--json", **options)
        return json.loads(done.stdout)

    def start(self, name, *flags, **options):
        found = self("start", name, "--log", self.log, *flags, **options)
        if "pid" in found:
            parent = procfs.stat(found["pid"]).parent
            self.parents.append((parent, procfs.stat(parent).started))
        return found

    def beside(self, name, server):
        """Start a replica with a port of its own in place of the server's, and return that."""
        return self.start(name, f"--port={server.port}=0")["ports"][str(server.port)]

    def close(self):
        for parent in self.parents:
            program.abandon(*parent)


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def chunk_names(store):
    return sorted(os.listdir(store / "chunks"))


HARMS = {
    "flipped": lambda data, at: data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :],
    "cut": lambda data, at: data[:at],
    "missing": lambda data, at: None,
}


@contextmanager
def harmed(path, how, at=None):
    """During the block the file is damaged in that way, by default in its middle."""
    data = path.read_bytes()
    path.unlink()  # a process may have it mapped
    if (bad := HARMS[how](data, len(data) // 2 if at is None else at)) is not None:
        path.write_bytes(bad)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        path.write_bytes(data)


def reseal(path, magic, change):
    """Change a sealed file's content, and keep its checksum right."""
    path.write_bytes(formats.sealed(magic, change(bytes(formats.read_sealed(path, magic)))))
