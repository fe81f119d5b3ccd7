"""Under the shim libuv makes no io_uring, which CRIU could not save. Everybody else still can."""

import errno
import sys
from pathlib import Path

import pytest

from support.snapshots import Tied, get, needs_criu
from support.standin import CKPTSCOPE, compile_c

SOURCE = Path(__file__).with_name("ring_user.c")
COUNT_RINGS = """
import glob, os, uvloop
loops = [uvloop.new_event_loop() for _ in range(2)]
links = [os.path.realpath(path) for path in glob.glob("/proc/self/fd/*")]
print(sum("io_uring" in link for link in links))
"""


@pytest.fixture
def ring_user(world, tmp_path):
    program = compile_c(tmp_path / "ring_user", SOURCE)
    if world.run([program]).stdout.startswith("-"):
        pytest.skip("this kernel gives us no io_uring")
    return program


def test_a_program_that_needs_io_uring_keeps_it(world, ring_user):
    assert world.ckptscope("run", "--", ring_user).stdout == "77 77 1 1 5\n"


def test_a_stripped_module_with_libuv_in_it_loses_only_libuvs_ring(world, ring_user):
    compile_c(ring_user, SOURCE, "-DWITH_LIBUV", "-s")
    assert world.ckptscope("run", "--", ring_user).stdout == f"{-errno.ENOSYS} 77 1 1 5\n"


@pytest.mark.usefixtures("ring_user")
def test_uvloop_makes_none_in_a_child_without_cuda_unless_it_is_told_to(world):
    child = ["sh", "-c", '"$@"; exit', "sh", sys.executable, "-c", COUNT_RINGS]
    under = [*CKPTSCOPE, "run", "--", *child]
    assert world.run(child).stdout == "2\n"
    assert world.run(under).stdout == "0\n"
    assert world.run(under, env={"UV_USE_IO_URING": "1"}).stdout == "2\n"


@needs_criu
def test_a_server_on_uvloop_is_saved_and_started(world, snapshot):
    server = Tied(world, "on_uvloop")
    snapshot("save", "a", "-p", server.pid, "--stop")
    server.popen.wait(30)
    snapshot.start("a")
    assert get(server.port) == "intact"
