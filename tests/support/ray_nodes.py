"""Run COUNT Ray nodes until killed. Prints the address, and each node's id and pids, as JSON.

Given a FOLDER too, each node finds its own ~/storeN there, as if it had a disk of its own.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys

from ray._private.accelerators import get_all_accelerator_resource_names
from ray.cluster_utils import Cluster

CLONE_NEWNS = 0x20000

cluster, nodes = Cluster(), []
for number in range(int(sys.argv[1])):
    os.environ["XDG_STATE_HOME"] = os.path.expanduser(f"~/state{number}")
    if sys.argv[2:]:
        assert not ctypes.CDLL(None).unshare(CLONE_NEWNS)
        os.mkdir(own := os.path.expanduser(f"~/store{number}"), 0o700)
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
        subprocess.run(["mount", "--bind", own, sys.argv[2]], check=True)
    node = cluster.add_node(
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,  # like the next line, this keeps Ray from looking for accelerators
        resources=dict.fromkeys(get_all_accelerator_resource_names() - {"GPU"}, 0),
        object_store_memory=80 << 20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
    )
    pids = [each.process.pid for kind in node.all_processes.values() for each in kind]
    nodes.append({"id": node.node_id, "pids": pids})
print(json.dumps({"address": cluster.address, "nodes": nodes}), flush=True)
signal.pause()
