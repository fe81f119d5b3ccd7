"""The record of a transition's steps, from which it is undone or finished, by us or a guardian."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckptscope.checkpoint.coordination.guardian import Guardian
from ckptscope.checkpoint.driver.client import Client, Identity
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.checkpoint.transition.member import Member
from ckptscope.checkpoint.transition.requests import OneStep, Request, Resume, Suspend

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ckptscope.checkpoint.transition.steps import StepName

_RECOVER = "ckptscope.checkpoint.transition.recovery:recover"


class Facts(NamedTuple):
    """What a guardian must know about the transition as a whole."""

    sequential: bool = False
    outlives_members: bool = False
    chose_store: bool = False
    tree: tuple[Identity, ...] = ()  # all that are suspended together, if the job is a tree
    gpus: tuple[tuple[Any, ...], ...] = ()  # each `Gpu`'s fields, just before the checkpoint
    undo_wait_s: float | None = None  # for GPU memory; if given, no signal ends that wait
    handed_over: tuple[int, ...] = ()  # the only pids that the guardian is to undo, if any


class Position(NamedTuple):
    """Where one member stands. `Member` explains the fields."""

    pid: int
    state: str
    home: str
    is_ours: bool
    pending: StepName | None
    applied_map: dict[bytes, bytes]


class Undo(NamedTuple):
    """There is no request to finish any more."""


Entry = Facts | Position | Request | Undo
_KINDS = {kind.__name__: kind for kind in (Facts, Position, Suspend, Resume, OneStep, Undo)}


class Journal:
    """Every entry is copied to a guardian before it is acted on, and replaces the last of its kind.

    If we die, the guardian finishes the request `to_finish`. Without one it undoes our steps.
    """

    def __init__(self, members: Sequence[Member], facts: Facts) -> None:
        self.members = {member.pid: member for member in members}
        self.facts = facts
        self.to_finish: Request | None = None
        self.guardian: Guardian | None = None
        self.wants_guardian = True

    @classmethod
    def replayed(
        cls, identities: Sequence[Identity], entries: Sequence[tuple[Any, ...]]
    ) -> Journal:
        """Return the journal as its client left it. A guardian has no guardian of its own."""
        journal = cls([Member(Client.identified(*identity)) for identity in identities], Facts())
        journal.wants_guardian = False
        for kind, *fields in entries:
            journal.write(_KINDS[kind](*fields))
        return journal

    def write(self, entry: Entry) -> None:
        if self.guardian:
            self.guardian.add((type(entry).__name__, *entry))
        if isinstance(entry, Facts):
            self.facts = entry
        elif not isinstance(entry, Position):
            self.to_finish = None if isinstance(entry, Undo) else entry
        elif member := self.members.get(entry.pid):
            member.state, member.home = State(entry.state), State(entry.home)
            member.is_ours, member.pending = entry.is_ours, entry.pending
            member.applied_map = entry.applied_map

    def surveyed(self, member: Member) -> None:
        member.was = member.home = member.state

    def start_guardian(self) -> None:
        """Call this on the transition's own thread, before the first change."""
        if self.guardian or not self.wants_guardian:
            return
        living = [member for member in self.members.values() if member.state != State.EXITED]
        self.guardian = Guardian(_RECOVER, [member.client.identity for member in living])
        self.guardian.__enter__()
        for entry in (
            self.facts,
            Undo() if self.to_finish is None else self.to_finish,
            *map(_position, living),
        ):
            self.write(entry)

    def hand_over(self, members: Sequence[Member]) -> bool:
        """Have a guardian undo these members when it can. Return whether one will."""
        self.wants_guardian = True
        self.start_guardian()
        self.write(Undo())
        self.write(self.facts._replace(handed_over=tuple(member.pid for member in members)))
        return self.guardian is not None and self.guardian.hand_over()

    def close(self) -> None:
        if self.guardian:
            self.guardian.__exit__()

    def begin(
        self, member: Member, step: StepName, device_map: Mapping[bytes, bytes] | None = None
    ) -> None:
        applied = member.applied_map if device_map is None else dict(device_map)
        self.write(_position(member)._replace(pending=step, applied_map=applied))

    def end(self, member: Member, state: State, by_us: bool = True) -> None:
        """Record where a process is now. Once somebody else has moved it, it is not ours."""
        is_ours = by_us and state not in (member.home, State.EXITED, State.FAILED)
        self.write(_position(member)._replace(pending=None, state=str(state), is_ours=is_ours))

    def rehome(self, member: Member, home: State) -> None:
        """Make an undo take the process to `home`, not back to where it was."""
        self.write(_position(member)._replace(home=str(home), is_ours=member.state != home))

    def unfinished(self) -> list[Member]:
        return [member for member in self.members.values() if member.pending or member.is_ours]


def _position(m: Member) -> Position:
    return Position(m.pid, str(m.state), str(m.home), m.is_ours, m.pending, m.applied_map)
