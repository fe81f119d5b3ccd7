"""A program that forks while it drives processes, as one with a pool of workers does."""

import sys

import pytest

from support.operating import states

PREAMBLE = """
import glob, os, signal, sys, threading, time
import ckptscope
job, world = ckptscope.Job([int(sys.argv[1])]), os.environ["STANDIN_DIR"]

def fork_a_sleeper():
    ready, tell = os.pipe()
    if not (child := os.fork()):
        os.closerange(0, 3)
        os.write(tell, b".")
        time.sleep(600)
    os.read(ready, 1)
    return child

def fork_during_the_step(faults_afterwards=""):
    while not glob.glob(world + "/holding.*"):
        time.sleep(0.005)
    child = fork_a_sleeper()
    with open(world + "/faults", "w") as file:
        file.write(faults_afterwards)
    return child
"""


@pytest.fixture
def target(world):
    return world.start(mib=1)


def host(world, target, code):
    """Return what the program prints. Its children stay until the test ends."""
    program = world.popen([sys.executable, "-c", PREAMBLE + code, target.pid])
    assert program.wait(60) == 0
    return program.stdout.read().split()


def test_a_fork_in_the_middle_of_connecting_shuts_nobody_out(world, target):
    code = """
from ckptscope.checkpoint.driver.pipe import Connection
request = Connection._request_pair
Connection._request_pair = lambda *arguments: (fork_a_sleeper(), request(*arguments))[1]
print(job.state())
"""
    assert host(world, target, code) == states(target) == ["running"]


def test_a_fork_during_a_restore_without_persistence_mode_does_not_keep_it_locked(world, target):
    world.ckptscope("suspend", "--pid", target.pid)
    world.faults("no-persistence", "hold-allocation")
    code = """
threading.Thread(target=fork_during_the_step, args=["no-persistence"]).start()
print(job.resume().members[0].state)
"""
    assert host(world, target, code) == ["running"] and target.intact()


def test_a_child_that_is_forked_during_a_suspend_can_be_told_to_stop(world, target):
    world.faults("hold-checkpoint")
    code = """
def other():
    os.kill(child := fork_during_the_step(), signal.SIGTERM)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
threading.Thread(target=other).start()
job.suspend()
"""
    assert host(world, target, code) == ["-15"]


@pytest.mark.parametrize("end", ["sys.exit()", "pass"])
def test_a_child_that_leaves_a_locked_block_leaves_the_job_alone(world, target, end):
    code = f"""
with job.locked():
    if child := os.fork():
        print(os.waitpid(child, 0)[1], job.state())
    else:
        {end}
"""
    assert host(world, target, code) == ["0", "locked"] and states(target) == ["running"]
