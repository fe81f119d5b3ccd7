"""Each obstacle is made in a real process. Where CRIU can run, it must agree with the doctor."""

import os
import pty
import shutil
import socket
import subprocess
import sys

import pytest

from ckptscope.checkpoint.doctor.criu import files, tree
from ckptscope.checkpoint.doctor.criu.obstacle import Task
from ckptscope.checkpoint.host import procfs

PROGRAM = """
import ctypes, fcntl, mmap, os, select, socket, sys, threading, time
from socket import *
libc = ctypes.CDLL(None, use_errno=True)
def call(result):
    if result == -1:
        raise OSError(ctypes.get_errno(), "refused")
    return result
def in_child(function):
    if not os.fork():
        try:
            kept = function()
            os.write(ready, b"ok")
        except OSError as error:
            os.write(ready, str(error).encode())
        os.close(ready)
        time.sleep(600)
    os.close(ready)
    time.sleep(600)
ready = int(sys.argv[2])
try:
    exec(sys.argv[1])
    os.write(ready, b"ok")
except OSError as error:
    os.write(ready, str(error).encode())
os.close(ready)
time.sleep(600)
"""
IO_URING = "call(libc.syscall(425, 4, ctypes.create_string_buffer(120)))"
SERVER = "s = create_server(('127.0.0.1', 0)); c = create_connection(s.getsockname())"
# What the process does, words of the finding, and the flags that get CRIU past it.
OBSTACLES = {
    "io_uring": (IO_URING, "`ckptscope run`", ()),
    "in a child": (f"in_child(lambda: {IO_URING})", "`ckptscope run`", ()),
    "userfaultfd": (
        "call(libc.syscall({'x86_64': 323}.get(os.uname().machine, 282), 1))",
        "userfaultfd",
        (),
    ),
    "device": ("os.open('/dev/fuse', os.O_RDWR)", "a device", ()),
    "tcp": (f"{SERVER}; a = s.accept()", "connected TCP", ("--tcp-established",)),
    "in flight": (SERVER, "to be accepted", ("--skip-in-flight", "--tcp-established")),
    "mptcp": ("s = socket(AF_INET, SOCK_STREAM, 262)", "multipathtcp=0", ()),
    "family": ("s = socket(AF_VSOCK, SOCK_STREAM)", "kind of socket", ()),
    "unix stream": ("s = socket(AF_UNIX); s.connect('stream')", "--external unix", ()),
    "unix datagrams": (
        "s = socket(AF_UNIX, SOCK_DGRAM); s.connect(os.path.abspath('datagrams'))",
        "datagram",
        ("--ext-unix-sk",),
    ),
    "lock": ("f = open('f', 'w'); fcntl.flock(f, fcntl.LOCK_EX)", "a lock", ("--file-locks",)),
    "ghost": (
        "f = open('f', 'wb', 0); f.write(b'x' * (5 << 19)); os.unlink('f')",
        "deleted file",
        ("--ghost-limit", "3M"),
    ),
    "renamed": (
        "f = open('f', 'w'); os.link('f', 'g'); os.unlink('f')",
        "name is gone",
        ("--link-remap",),
    ),
    "packet pipe": ("os.pipe2(os.O_DIRECT)", "packet mode", ()),
    "system v": (
        "i = call(libc.shmget(0, 4096, 0o600)); libc.shmat(i, None, 0); libc.shmctl(i, 0, None)",
        "unshare --ipc",
        (),
    ),
    "nested": ("in_child(lambda: call(libc.unshare(0x14000000)))", "namespace", ()),
    "traced": ("in_child(lambda: call(libc.ptrace(0, 0, 0, 0)))", "is traced", ()),
    "pidfd": ("os.pidfd_open(os.getppid())", "pidfd of a process outside", ()),
}
HARMLESS = """
kept = [socketpair(), os.pipe(), os.eventfd(0), select.epoll(), os.memfd_create('m'), os.openpty()]
kept += [create_server(('127.0.0.1', 0)), socket(AF_INET, SOCK_DGRAM), mmap.mmap(-1, 4 << 20)]
kept += [open('/dev/urandom'), open('small', 'w')]
os.unlink('small')
os.write(kept[4], bytes(4 << 20))
in_child(lambda: None)
"""


@pytest.fixture
def start(world, tmp_path, monkeypatch):
    def start(code, **options):
        reading, writing = os.pipe()
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        command = [sys.executable, "-IS", "-c", PROGRAM, code, writing]
        popen = world.popen(command, pass_fds=[writing], **quiet | options)
        os.close(writing)
        with open(reading) as answer:
            said = answer.read()
        assert said
        if said != "ok":
            pytest.skip(f"this kernel does not let us make that: {said}")
        return popen.pid

    monkeypatch.chdir(tmp_path)
    return start


def criu_dumps(pid, folder, *flags):
    command = ["criu", "dump", "--tree", str(pid), "--leave-running", "-D", folder, *flags]
    return subprocess.run(command, capture_output=True, timeout=60).returncode == 0


@pytest.fixture(scope="module")
def has_criu():
    if not shutil.which("criu") or os.geteuid():
        return False
    is_old = subprocess.check_output(["criu", "--version"]).startswith(b"Version: 3.")
    return not is_old and subprocess.run(["criu", "check"], capture_output=True).returncode == 0


@pytest.mark.parametrize("kind", OBSTACLES)
def test_an_obstacle_is_named_with_its_remedy(start, has_criu, tmp_path, kind):
    code, words, flags = OBSTACLES[kind]
    with (
        socket.create_server("stream", family=socket.AF_UNIX) as server,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sink,
    ):
        sink.bind(str(tmp_path / "datagrams"))
        pid = start(code)
        with server.accept()[0] if kind == "unix stream" else server:
            found = [*tree.examine(pid)]
            assert {(finding.check, finding.level) for finding in found} == {("criu", "warning")}
            assert words in " ".join(f"{f.detail} {f.remedy}" for f in found)
            assert tuple(flag for f in found for flag in f.criu_flags) == flags
            if has_criu:
                assert not criu_dumps(pid, tmp_path)
                # To dump a connection, CRIU would change this machine's firewall.
                if flags and "--tcp-established" not in flags:
                    assert criu_dumps(pid, tmp_path, *flags)


def test_what_criu_can_dump_is_not_reported(start, has_criu, tmp_path):
    pid = start(HARMLESS)
    ((check, level, detail, *_),) = tree.examine(pid)
    assert (check, level) == ("criu", "ok") and "the 1 below it" in detail
    assert not has_criu or criu_dumps(pid, tmp_path)


def test_a_worker_is_examined_with_its_whole_program(start):
    parent = start(f"{IO_URING}; in_child(lambda: os.closerange(3, ready))")
    (child,) = procfs.descendants(parent)
    assert parent in {finding.pid for finding in tree.examine(child) if finding.level != "ok"}
    (finding, *_) = tree.examine_from(child)
    assert "does not lead a session" in finding.detail and finding.criu_flags == ("--shell-job",)


def test_a_terminal_and_a_pipe_from_outside(start):
    master, terminal = pty.openpty()
    pid = start("pass", stdin=terminal, stdout=subprocess.PIPE)
    found = {finding.check: finding for finding in tree.examine(pid)}
    assert os.ttyname(terminal) in found["criu"].detail
    assert "--inherit-fd" in found["criu-restore"].remedy
    os.close(master), os.close(terminal)


def test_devices_that_this_machine_lacks():
    paths = ("/dev/infiniband/uverbs0", "/dev/nvidiactl", "/dev/gdrdrv", "[uprobes]")
    maps = [procfs.Mapping(0, 4096, "rw-s", path) for path in paths]

    def rules(uses_cuda):
        return [found.rule for found in files.obstacles(Task(1, uses_cuda, [], maps), False)]

    assert rules(False) == [files.RDMA, files.NVIDIA, files.DEVICE, files.UPROBES]
    assert files.NVIDIA not in rules(True)
