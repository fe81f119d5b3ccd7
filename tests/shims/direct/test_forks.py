"""A fork at the worst moment: just after the shim has given up an address or a descriptor."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptscope.checkpoint.driver.pipe import Connection
from support import freezer
from support.direct import Program
from support.guard import toggle

CLOSE, MUNMAP, MREMAP, OPENAT = 3, 11, 25, 257


@pytest.mark.skipif(platform.machine() != "x86_64", reason="has the numbers of x86-64's calls")
def test_a_child_keeps_what_the_program_took_after_the_shim_let_go(world):
    program = Program(world, keep=1, threads=1, pack=0)
    program("allocate(2)")
    program.cycle()
    program("allocate(60)")  # so that the kept copy must move to grow
    program.order(CKPTSCOPE_KEEP=0)
    with Connection(program.pid) as connection:
        service = connection._thread.tid

    def cycle():
        states.extend((toggle(program), bool(program.order().away), toggle(program)))

    states, lost, tried, pipes = [], [], set(), set()
    with ThreadPoolExecutor(1) as pool:
        for number, first, result in freezer.calls(service, lambda: pool.submit(cycle)):
            if number == OPENAT and os.path.exists(name := f"/proc/{program.pid}/fd/{result}"):
                pipes |= {result} if os.readlink(name).startswith("pipe:") else set()
            elif number == CLOSE and first in pipes:
                pipes.remove(first)
                tried.add(number)
                lost += [number] * program(f"child_loses_descriptor({first})")
            elif number in (MUNMAP, MREMAP) and result >= 0:
                tried.add(number)
                lost += [number] * program(f"child_loses_page({first})")
    assert states == [(0, "checkpointed"), True, (0, "running")] and program.intact()
    assert tried == {CLOSE, MUNMAP, MREMAP} and lost == []
