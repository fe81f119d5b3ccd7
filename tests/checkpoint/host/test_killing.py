import sys

from ckptscope.checkpoint.host import killing, procfs
from support.standin import wait_for

# Each of 40 processes forks the next, so the tree is still growing when it is killed.
GROWING = """
import os, time
for _ in range(40):
    if os.fork():
        break
    print(os.getpid(), flush=True)
    time.sleep(0.002)
time.sleep(100)
"""


def test_a_tree_that_is_still_forking_is_killed_whole(world):
    root = world.popen([sys.executable, "-c", GROWING])
    root.stdout.readline()
    assert killing.kill_trees([root.pid]) == {}
    assert len(root.stdout.readlines()) < 40  # the pipe ends only once all of them have


def test_a_later_process_with_the_same_pid_is_spared(world):
    sleeper = world.popen(["sleep", "100"])
    started = procfs.start_time(sleeper.pid)
    assert killing.kill(lambda: {sleeper.pid: started - 1}, lambda: True) == {}
    assert procfs.is_alive(sleeper.pid, started) and not procfs.is_alive(sleeper.pid, started - 1)
    sleeper.kill()
    wait_for(lambda: not procfs.remains(sleeper.pid, started))  # though nobody has reaped it
