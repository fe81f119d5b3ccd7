"""Share out an amount of GPU memory among a job's processes, for a park that leaves the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.shim import channel, orders


def shares(movable: Mapping[int, int], amount: int) -> dict[int, int]:
    """Return each process's part of `amount`, in proportion to the bytes that it can move."""
    total = sum(movable.values()) or 1
    return {pid: -(-amount * ours // total) for pid, ours in movable.items()}


def copy_ahead(clients: Sequence[Client], amount: int) -> None:
    """Copy to the host, while the job runs, just what a park that frees `amount` would take."""
    found = {client: shim for client in clients if (shim := channel.ask_by(client))}
    parts = shares({c.pid: shim.direct.tracked_bytes for c, shim in found.items()}, amount)
    for client in (client for client in found if parts[client.pid]):
        try:
            channel.ask_by(client, orders.copy_part_ahead(parts[client.pid]))
        except channel.OrderFailed as failure:
            raise Refused(f"Cannot copy ahead in {client.pid}: {failure.why}.") from None
