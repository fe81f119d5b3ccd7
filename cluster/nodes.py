"""Ray's nodes: listing them, and putting an actor on one."""

from collections.abc import Callable
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# An actor's children must outlive it: servers wait to be adopted, and guardians undo its steps.
_SPARE_CHILDREN = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "0"}}


def living() -> dict[str, dict[str, Any]]:
    """Return what Ray says of each node that is alive, by its id."""
    describe: Callable[[], list[dict[str, Any]]] = ray.nodes
    return {node["NodeID"]: node for node in describe() if node["Alive"]}


def start_actor(kind: type, node: str, *arguments: Any, **options: Any) -> Any:
    """Start an actor on the node with that id, and return its handle. It takes no CPU from Ray."""
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    options |= {"num_cpus": 0, "scheduling_strategy": place, "runtime_env": _SPARE_CHILDREN}
    return ray.remote(kind).options(**options).remote(*arguments)
