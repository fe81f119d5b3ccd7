"""Take a job through an operation's stages, and then those who have joined it meanwhile."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import NoProcess
from ckptscope.checkpoint.transition import operations
from ckptscope.checkpoint.transition.member import Member
from ckptscope.checkpoint.transition.requests import Resume, Suspend
from ckptscope.checkpoint.transition.roster import Roster
from ckptscope.checkpoint.transition.runner import Transition
from ckptscope.checkpoint.transition.stepper import AWAY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_MOST_LATE_ROUNDS = 3


class Rounds:
    """One operation on the members of one machine, as a context manager.

    `first` is the transition of those that were there at the start, and has the result of all. Each
    round of newcomers has one more, which ends with the block too. `how` is `Transition`'s.
    """

    def __init__(self, roster: Roster, verb: str, **how: Any) -> None:
        self._roster, self._verb, self._how = roster, verb, how
        self._open = ExitStack()
        self._lost: Sequence[Client] = ()
        roster.look()
        if verb == "resume":
            self._lost = roster.recall_suspended()
        if not how.get("outlives_members"):
            roster.forget_the_dead()
        self.first = Transition(roster.clients, verb, **how)
        self._current: Transition | None = self.first

    def __enter__(self) -> Rounds:
        self._open.callback(self._roster.forget_the_dead)
        with self._open:
            self._open.enter_context(self.first)
            if self._how.get("outlives_members") and self.first.among(*AWAY):
                self._report_the_lost()
            kept = self._open.pop_all()
        self._open = kept
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open.__exit__(*failure)

    def _report_the_lost(self) -> None:
        for client in self._lost:
            self.first.members.append(member := Member(client))
            member.state = State.EXITED
            death = NoProcess(f"Process {client.pid} exited while it was suspended.")
            self.first.blame(member, death)

    def take(self, stage: operations.Stage, request: Suspend | Resume) -> None:
        """Take the members of this round through one stage."""
        if not (run := self._current):
            return
        if isinstance(request, Suspend):
            if self._roster.is_tree:
                tree = tuple(client.identity for client in self._roster.clients)
                run.journal.write(run.journal.facts._replace(tree=tree))
            if request.free and run is not self.first:  # the others have given back enough
                request = request._replace(free=0)
        stage(run, request)

    def admit_newcomers(self) -> bool:
        """Begin a round for those who have joined since the last. Return whether any have."""
        self._current = None
        if newcomers := self._roster.newcomers(self.first.members):
            late = Transition(newcomers, self._verb, **self._how)
            self.first.members += late.members
            self._current = self._open.enter_context(late)
        return bool(newcomers)

    def refuse_newcomers(self) -> None:
        self._roster.refuse_newcomers(self.first.members)

    def carry_out(self, request: Suspend | Resume) -> None:
        conduct(request, lambda method, *arguments: [method(self, *arguments)])


def conduct(request: Suspend | Resume, everywhere: Callable[..., Sequence[object]]) -> None:
    """Carry out the request, on one machine or on several in step.

    `everywhere(method, *arguments)` calls a method of each machine's `Rounds`, and returns what
    each gave. It raises if any of them does.
    """
    for late_rounds in range(_MOST_LATE_ROUNDS + 1):
        for stage in operations.stages(request):
            everywhere(Rounds.take, stage, request)
        if isinstance(request, Resume):  # whoever has joined is running already
            return
        if late_rounds == _MOST_LATE_ROUNDS:
            everywhere(Rounds.refuse_newcomers)
        elif not any(everywhere(Rounds.admit_newcomers)):
            return
