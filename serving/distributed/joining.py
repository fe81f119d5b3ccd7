"""Joining a Ray cluster, with errors that say what to check."""

import logging
import socket

import ray
from ray.exceptions import RayError

from ckptscope.errors import Error
from ckptscope.serving.config import parse_address

_CONNECT_PATIENCE_S = 10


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
