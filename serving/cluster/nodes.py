"""Ray's nodes: joining them, listing them, and putting an actor on one."""

import logging
import socket
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ckptscope.errors import Error
from ckptscope.serving.config import parse_address

_CONNECT_PATIENCE_S = 10
# An actor's children must outlive it: servers wait to be adopted, and guardians undo its steps.
_SPARE_CHILDREN = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "0"}}


def connect(address: str) -> None:
    """Join the cluster whose head is at `HOST:PORT`, or with `auto` the one on this machine."""
    if "://" in address:
        raise Error(
            f"Cannot use {address}: the gateway must run on one of the cluster's nodes. "
            "Give the head's HOST:PORT, or auto."
        )
    try:
        if address != "auto":  # Ray itself would go on trying for many minutes
            socket.create_connection(parse_address(address), _CONNECT_PATIENCE_S).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        why = (str(error).splitlines() or ["no answer"])[0].rstrip(".")
        raise Error(
            f"Cannot join the Ray cluster at {address}: {why}. Check it with `ray status`."
        ) from None


def living() -> dict[str, dict[str, Any]]:
    """Return what Ray says of each node that is alive, by its id."""
    describe: Callable[[], list[dict[str, Any]]] = ray.nodes
    return {node["NodeID"]: node for node in describe() if node["Alive"]}


def start_actor(kind: type, node: str, *arguments: Any, **options: Any) -> Any:
    """Start an actor on the node with that id, and return its handle. It takes no CPU from Ray."""
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    options |= {"num_cpus": 0, "scheduling_strategy": place, "runtime_env": _SPARE_CHILDREN}
    return ray.remote(kind).options(**options).remote(*arguments)
