"""A real Ray cluster on this machine, which listens on loopback and contacts nothing outside."""

import json
import os
import secrets
import sys
from contextlib import suppress
from importlib.util import find_spec

import pytest

from ckptscope.checkpoint.host import procfs
from support.standin import ROOT

needs_ray = pytest.mark.skipif(not (find_spec("ray") or os.getenv("CI")), reason="needs ray")


def private_environment(home):
    """Even with its dashboard and statistics off, Ray asks the clouds' metadata addresses where it
    is, unless a file says so, and it reports once that statistics are off."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # not a URL, so nothing is sent
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # use loopback, and look for no other address
        "RAY_enable_gpu_metrics_collection": "0",
        "RAY_enable_metrics_collection": "0",
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_TMPDIR": str(home),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
    }


class Cluster:
    """The first node is the head. `home` must be short, since it will hold Unix sockets.

    With `store`, each node has a folder of its own at that path, and gets the variables of `env`.
    """

    def __init__(self, world, home, count, store=None, env=None):
        self.home, self.env = home, private_environment(home) | (env or {})
        script = ROOT / "tests" / "support" / "ray_nodes.py"
        self.popen = world.popen(
            [sys.executable, "-P", script, count, *[store] * bool(store)], self.env
        )
        said = json.loads(next(line for line in self.popen.stdout if line.startswith("{")))
        self.address, self.nodes = said["address"], said["nodes"]

    def processes(self, number):
        roots = self.nodes[number]["pids"]
        return [pid for root in roots for pid in (root, *procfs.descendants(root))]

    def node_of(self, pid):
        return next(n for n in range(len(self.nodes)) if pid in self.processes(n))

    def kill(self, number):
        """As if the machine lost its power: its model servers go too."""
        for pid in self.processes(number):
            with suppress(ProcessLookupError):
                os.kill(pid, 9)

    def close(self):
        for number in range(len(self.nodes)):
            self.kill(number)
