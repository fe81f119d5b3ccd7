"""Admit a restore only if it fits.

A restore that runs out of GPU memory is fatal: the process stays checkpointed for good.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from ckptscope.checkpoint.admission import needs, visibility
from ckptscope.checkpoint.coordination import ledger
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.devicemap import uuid_text
from ckptscope.checkpoint.driver.pipe import GiveUp
from ckptscope.checkpoint.errors import NoRoom, Refused, WrongState
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.text import MIB, size

MARGIN = 32 * MIB  # for each process: what the driver takes and NVML does not charge to it
_IDLE = 16 * MIB  # less than any context takes
_POLL_S = 0.1


class _Share(NamedTuple):
    pid: int
    held: int
    spare: int | None
    estimated: bool
    loose: bool
    margin: int


class Demand(NamedTuple):
    """What the processes need of one GPU."""

    pids: list[int]
    total: int
    estimated: bool
    loose: bool

    def fits(self, gpu: nvml.Gpu, claimed: int = 0) -> bool:
        if gpu.free_bytes is None or self.total + claimed <= gpu.free_bytes:
            return True
        # A process that filled a card by itself cannot hope for more than an empty one.
        idle = not claimed and gpu.taken_bytes is not None and gpu.taken_bytes < _IDLE
        could = self.loose or self.total <= gpu.free_bytes + 2 * MARGIN
        return idle and could and len(self.pids) == 1


def check_workspace(clients: Sequence[Client], gpus: Sequence[nvml.Gpu]) -> None:
    """A checkpoint takes GPU memory too: on a card with no room for 2 MiB more, it failed."""
    for gpu in gpus:
        pids = [client.pid for client in clients if client.pid in gpu.used_by]
        if pids and gpu.free_bytes is not None and gpu.free_bytes < MARGIN:
            raise NoRoom(
                f"Cannot checkpoint {', '.join(map(str, pids))}: GPU {gpu.number} has "
                f"{size(gpu.free_bytes)} free, and the driver needs room to work in. Nothing was "
                f"changed. Leave {size(MARGIN)} free.",
                options=["force"],
                pids=pids,
            )


def _check_map(pid: int, need: needs.Need, moves: dict[str, str], here: dict[str, str]) -> None:
    """`here` has the name of each GPU by its UUID."""
    problems = [f"{new} is not on this machine" for new in moves.values() if new not in here]
    if not need.estimated:
        problems += [f"it leaves out {old}, which is used" for old in need.held if old not in moves]
    problems += [
        f"it moves from {here[old]} to {here[new]}, and the driver needs the same kind of GPU"
        for old, new in moves.items()
        if old in here and new in here and here[old] != here[new]
    ]
    if problems:
        raise Refused(
            f"Cannot restore {pid} with this device map: {problems[0]}. Nothing was changed. "
            "Name every GPU that the process can see, by the UUIDs of `nvidia-smi -L`."
        )


def _from_elsewhere(
    client: Client, need: needs.Need, gone: str, gpus: Sequence[nvml.Gpu]
) -> needs.Need:
    """Return the need of a process whose GPU is not here, and for which no map names another.

    One that CRIU has brought from another machine may be put on any GPU that it can see.
    """
    if ledger.recall(client):
        raise Refused(
            f"Cannot restore {client.pid}: it was on {gone}, which is no longer on this machine. "
            "Nothing was changed. Name another GPU in a device map.",
            options=["device_map"],
            pids=[client.pid],
        )
    held = dict.fromkeys(visibility.candidates(client.pid, gpus), max(need.held.values()))
    return needs.Need(held, {}, estimated=True)


def demands(
    clients: Sequence[Client], pairs: Mapping[bytes, bytes], gpus: Sequence[nvml.Gpu]
) -> dict[str, Demand]:
    """Return what the processes need of each GPU, by its UUID."""
    here = {gpu.uuid: gpu.name for gpu in gpus if gpu.uuid}
    shares = defaultdict(list)
    for client in clients if here else ():
        need = needs.of(client, gpus)
        held, own = need.held, {} if need.parked else needs.map_for(client, pairs)
        if moves := {uuid_text(old): uuid_text(new) for old, new in own.items()}:
            _check_map(client.pid, need, moves, here)
            if not held.keys() <= moves.keys():  # it may come from another machine
                held = dict.fromkeys(moves, max(held.values()))
        elif not need.parked and (gone := held.keys() - here.keys()):
            held = (need := _from_elsewhere(client, need, min(gone), gpus)).held
        margin = 0 if need.parked else MARGIN  # a refill that fails can be tried again
        for old, amount in held.items():
            new = moves.get(old, old)
            spare = need.spare.get(old) if new == old else None
            shares[new].append(
                _Share(client.pid, amount, spare, need.estimated, need.loose, margin)
            )
    return {uuid: _add_up(listed) for uuid, listed in shares.items()}


def _add_up(shares: Sequence[_Share]) -> Demand:
    # Processes that were checkpointed with less to spare must not be stranded for lack of it.
    margin = min(
        [sum(share.margin for share in shares), *(s.spare for s in shares if s.spare is not None)]
    )
    return Demand(
        pids=[share.pid for share in shares],
        total=sum(share.held for share in shares) + margin,
        estimated=any(share.estimated for share in shares),
        loose=any(share.loose for share in shares),
    )


def shortfall(
    wanted: Mapping[str, Demand], gpus: Sequence[nvml.Gpu], claimed: Mapping[str, int]
) -> NoRoom | None:
    for gpu in gpus:
        demand, others = wanted.get(gpu.uuid), claimed.get(gpu.uuid, 0)
        if demand and not demand.fits(gpu, others):
            return NoRoom(
                f"Cannot restore {', '.join(map(str, demand.pids))}: "
                f"{'it needs' if len(demand.pids) == 1 else 'they need'} "
                f"{'an estimated ' if demand.estimated else ''}{size(demand.total)} on GPU "
                f"{gpu.number} and {size(gpu.free_bytes or 0)} is free"
                f"{f', with {size(others)} promised to other restores' if others else ''}. "
                "Nothing was changed. Free some memory, or wait for it.",
                options=["wait", "force", *["device_map"] * demand.estimated],
                pids=demand.pids,
            )
    return None


@contextmanager
def admitted(
    clients: Sequence[Client],
    pairs: Mapping[bytes, bytes],
    wait_s: float = 0,
    give_up: GiveUp | None = None,
) -> Iterator[None]:
    """Restore the suspended `clients` in this block. Their room is claimed until it ends."""
    began = time.monotonic()
    wanted, was = None, dict[Client, str]()
    with ExitStack() as stack:
        while True:
            with nvml.kept_open():
                if wanted is None:
                    wanted = demands(clients, pairs, nvml.gpus())
                # Claims are read first, so that one that ends meanwhile is counted at least once.
                with ledger.claims(give_up) as claimed:
                    gpus = nvml.gpus()
                    if not (refusal := shortfall(wanted, gpus, claimed)):
                        amounts = {uuid: demand.total for uuid, demand in wanted.items()}
                        stack.enter_context(ledger.claim(amounts, clients))
                        break
            # Part of a claim may be allocated already, so the answer is known only at its end.
            patience_s = 0 if shortfall(wanted, gpus, {}) else ledger.CLAIM_PATIENCE_S
            if time.monotonic() - began >= max(wait_s, patience_s) or (give_up and give_up()):
                raise refusal
            time.sleep(_POLL_S)
            for client in clients:
                if (state := client.state()) == "running" or state != was.setdefault(client, state):
                    raise WrongState(
                        f"Process {client.pid} became {state} while we waited for room.",
                        pids=[client.pid],
                    )
            wanted = None
        yield
