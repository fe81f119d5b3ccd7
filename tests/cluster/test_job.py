"""A job on two real Ray nodes on this machine. One test, since a cluster takes long to start."""

import json
import sys
import tempfile
from pathlib import Path

import pytest

from ckptscope import Job
from support import ray_cluster
from support.operating import actions, start_several, states
from support.standin import wait_for
from support.trees import Launcher

DRIVER = """
import json, sys, ray, ckptscope
from ckptscope.cluster import ClusterJob
ray.init(sys.argv[1], logging_level="error", log_to_driver=False)
job = ClusterJob(json.loads(sys.argv[2]), tree=True)
for line in sys.stdin:
    try:
        print("done on", len(getattr(job, line.strip())()), flush=True)
    except ckptscope.Error as error:
        print(type(error).__name__, repr(str(error)), flush=True)
"""

pytestmark = [ray_cluster.needs_ray, pytest.mark.timeout(400)]


@pytest.fixture
def cluster(world):
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="r", ignore_cleanup_errors=True) as home:
        cluster = ray_cluster.Cluster(world, Path(home), 2)
        yield cluster
        cluster.close()


def test_a_job_fails_grows_and_loses_its_owner_on_both_nodes_as_one(world, cluster):
    first, second = targets = start_several(world, 2)
    tree = Launcher(world, 1)
    pids = {cluster.nodes[0]["id"]: [first.pid, tree.pid], cluster.nodes[1]["id"]: [second.pid]}
    driver = world.popen(
        [sys.executable, "-c", DRIVER, cluster.address, json.dumps(pids)], cluster.env
    )

    def ask(operation):
        print(operation, file=driver.stdin, flush=True)
        return driver.stdout.readline().strip()

    world.set("result", 1)
    world.faults("fail-lock", pid=second.pid)
    assert ask("suspend").startswith(f"DriverError 'On node {cluster.nodes[1]['id'][:8]}: ")
    assert actions(world, first) == ["lock", "unlock"] and states(*targets) == ["running"] * 2

    # A process joins on one node, while the other node is still checkpointing.
    world.faults("hold-checkpoint", pid=second.pid)
    print("suspend", file=driver.stdin, flush=True)
    world.holding()
    wait_for(lambda: Job(tree.workers).state() == "checkpointed")
    tree.add()
    world.faults(pid=second.pid)
    assert driver.stdout.readline() == "done on 2\n" and states(*targets) == ["checkpointed"] * 2
    assert Job(tree.workers).state() == "checkpointed"
    assert ask("resume") == "done on 2" and first.intact() and second.intact()

    world.faults("hold-lock", pid=second.pid)  # and meanwhile the job's owner is killed
    print("suspend", file=driver.stdin, flush=True)
    wait_for(lambda: states(first) == ["locked"])
    driver.kill()
    wait_for(lambda: states(first) == ["running"], 60)
    world.faults(pid=second.pid)
    wait_for(lambda: states(second) == ["running"], 60)
