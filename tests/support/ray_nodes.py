"""Run COUNT Ray nodes until killed. Prints the address, and each node's id and pids, as JSON."""

import json
import os
import signal
import sys

from ray._private.accelerators import get_all_accelerator_resource_names
from ray.cluster_utils import Cluster

cluster, nodes = Cluster(), []
for number in range(int(sys.argv[1])):
    os.environ["XDG_STATE_HOME"] = os.path.expanduser(f"~/state{number}")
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
