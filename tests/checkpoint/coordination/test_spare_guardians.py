"""A guardian that was started beforehand does all that a new one would."""

import os
import signal
import sys

import pytest

from ckptscope import Job
from ckptscope.checkpoint.coordination import guardian
from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.errors import Busy
from ckptscope.checkpoint.host import procfs
from support.gateway import is_gone
from support.operating import settled_states
from support.standin import wait_for

pytestmark = pytest.mark.usefixtures("no_real_gpu")
CLIENT = """
import os, sys, ckptscope
from ckptscope.checkpoint.coordination import guardian
guardian.keep_ready(3)
del os.posix_spawn
with ckptscope.Job([int(sys.argv[1])]).suspended():
    pass
"""


def children():
    return set(procfs.descendants(os.getpid()))


def test_a_spare_keeps_the_hold_and_finishes_for_its_dead_client(world):
    target = world.start(mib=1)
    world.faults("hold-checkpoint")
    client = world.popen([sys.executable, "-c", CLIENT, target.pid])
    world.holding()
    spares = procfs.descendants(client.pid)
    client.kill()
    client.wait()
    with pytest.raises(Busy), holding([target.pid], timeout_s=0.3):
        pass
    world.faults()
    wait_for(lambda: all(map(is_gone, spares)))
    assert len(spares) == 3 and settled_states(target) == ["running"] and target.intact()


def test_a_dead_spare_is_passed_over_and_the_rest_are_dismissed(world):
    target = world.start(mib=1)
    before, descriptors = children(), len(os.listdir("/proc/self/fd"))
    guardian.keep_ready(2)
    try:
        for pid in children() - before:
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda pid=pid: procfs.stat(pid).state == "Z")
        with Job([target.pid]).locked():
            assert sum(procfs.stat(pid).state != "Z" for pid in children() - before) == 1
    finally:
        guardian.keep_ready(0)
    assert children() == before and len(os.listdir("/proc/self/fd")) == descriptors
