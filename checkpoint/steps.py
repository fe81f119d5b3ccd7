"""A checkpoint and a restore with their bookkeeping. The caller checks for room."""

from collections.abc import Mapping, Sequence

from ckptscope.checkpoint.admission import gpuroom, hostroom, ledger, needs
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.host import nvml


def check_checkpoint(clients: Sequence[Client], gpus: Sequence[nvml.Gpu]) -> None:
    hostroom.check(clients, gpus)
    gpuroom.check_workspace(clients, gpus)


def checkpoint(client: Client, gpus: Sequence[nvml.Gpu]) -> None:
    """`gpus` is as they were once the process was locked."""
    client.act(Action.CHECKPOINT)
    needs.record(client, gpus)


def restore(client: Client, pairs: Mapping[bytes, bytes]) -> None:
    client.act(Action.RESTORE, pairs)
    ledger.forget(client)
