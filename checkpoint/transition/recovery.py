"""In a guardian: finish or undo the transition of a client that has died, or has stopped waiting.

The driver cannot cancel a step, and serves one command at a time. So the answer to a query says
that the client's last step is over, and where it left the process.
"""

import math
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ckptscope.checkpoint.admission import needs
from ckptscope.checkpoint.coordination import hold, ledger
from ckptscope.checkpoint.driver.client import Identity
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import NoProcess, NotCuda, OwnerAway
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.transition import operations, parallel, steps
from ckptscope.checkpoint.transition.journal import Journal
from ckptscope.checkpoint.transition.member import Member
from ckptscope.checkpoint.transition.requests import OneStep, Request
from ckptscope.checkpoint.transition.stepper import Stepper
from ckptscope.errors import Error

_RETRY_S = 0.2


def _catch_up(run: Stepper, member: Member) -> None:
    """Wait for the process to answer, and do the bookkeeping that its last step still lacks."""
    client, step = member.client, member.pending
    client.patience_s = math.inf
    try:
        while (state := steps.observe(client)).is_passing:
            time.sleep(_RETRY_S)
    except (NoProcess, NotCuda):
        state = State.EXITED
    if (step, state) == ("checkpoint", State.CHECKPOINTED):
        gpus = [nvml.Gpu(*fields) for fields in run.journal.facts.gpus]
        needs.record(client, gpus, run.circumstances(member))
    elif (step, state) == ("restore", State.LOCKED):
        ledger.forget(client)
    may_have_moved = step not in (None, "query")
    run.journal.end(member, state, may_have_moved or (member.is_ours and state == member.state))
    member.announce(None)


def _finish(run: Stepper, request: Request) -> bool:
    """Return whether the request could be finished."""
    with suppress(Error, OSError):
        run.run("query", run.members, lambda member: _catch_up(run, member))
        if not isinstance(request, OneStep):
            operations.carry_out(run, request)
        return True
    return isinstance(request, OneStep)


def _undo(run: Stepper, members: Sequence[Member]) -> None:
    """Undo each process as soon as it answers: one that does not must not hold up the others."""
    answered: queue.SimpleQueue[Member] = queue.SimpleQueue()
    turns = threading.Semaphore(parallel.widest(len(members)))

    def await_answer(member: Member) -> None:
        while True:
            with suppress(Error, OSError), turns:  # it is stopped or frozen, for now
                _catch_up(run, member)
                return answered.put(member)
            time.sleep(_RETRY_S)

    for member in members:
        threading.Thread(target=await_answer, args=[member], daemon=True).start()
    left = set(members)
    waiting: list[Member] = []  # importers, whose unlock needs an owner that is among those left
    while left:
        known = len(run.failures)
        run.undo(tried := [*waiting, answered.get()])
        held_up = {pid for e in run.failures[known:] if isinstance(e, OwnerAway) for pid in e.pids}
        left = left.difference(tried).union(member for member in tried if member.pending)
        waiting = [m for m in tried if left and not m.pending and m.pid in held_up]
        for member in tried:
            if member.pending:
                threading.Timer(_RETRY_S, await_answer, [member]).start()
            elif member.hold and member not in waiting:
                member.hold.close()


def recover(identities: list[Identity], *entries: tuple[Any, ...]) -> None:
    """The arguments are what `Journal` gave its guardian."""
    run = Stepper(journal := Journal.replayed(identities, entries))
    if not journal.unfinished() and not journal.facts.chose_store:
        return
    holds = {each.pid: each for each in hold.in_force()}
    for member in run.members:
        member.hold = holds.get(member.pid)
    if journal.to_finish and _finish(run, journal.to_finish):
        return
    only = journal.facts.handed_over or journal.members
    members = [member for member in journal.unfinished() if member.pid in only]
    for member in run.members:
        if member.hold and member not in members:
            member.hold.close()
    run.undo([])
    _undo(run, members)
