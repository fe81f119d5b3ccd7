"""The record of a transition's steps, from which it is undone, by us or by a guardian."""

from __future__ import annotations

from collections.abc import Sequence

from ckptscope.checkpoint.coordination.guardian import Guardian
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.transition.member import Member

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

DELEGATED = "delegated"  # as a pending step: whatever happens to the process counts as ours
_RECOVER = "ckptscope.checkpoint.transition.recovery:recover"


class UndoLog:
    """Every entry is applied to the members, and copied to a guardian before it is acted on.

    An entry is `(pid, fields)`, which sets fields of that member, or with pid 0 of `facts`. Those
    are what a guardian needs besides, such as the operation that it should finish.
    """

    def __init__(self, members: Sequence[Member], **facts: object) -> None:
        self.members = {member.pid: member for member in members}
        self.facts: dict[str, Any] = facts
        self.guardian: Guardian | None = None
        self.wants_guardian = True

    @classmethod
    def replayed(
        cls,
        identities: Sequence[tuple[int, int, str]],
        entries: Sequence[tuple[int, dict[str, Any]]],
    ) -> UndoLog:
        """Return the log as its client left it. A guardian has no guardian of its own."""
        log = cls([Member(Client.identified(*identity)) for identity in identities])
        log.wants_guardian = False
        for pid, fields in entries:
            log._write(pid, **fields)
        return log

    def surveyed(self, member: Member) -> None:
        member.was = member.home = member.state

    def guard(self) -> None:
        """Start the guardian. Call this on the transition's own thread, before the first change."""
        if self.guardian or not self.wants_guardian:
            return
        living = [member for member in self.members.values() if member.state != State.EXITED]
        self.guardian = Guardian(_RECOVER, [member.client.identity for member in living])
        self.guardian.__enter__()
        self.add_facts(**self.facts)
        for member in living:
            states = {"state": str(member.state), "home": str(member.home)}
            self._write(member.pid, **states, is_ours=member.is_ours, pending=member.pending)

    def hand_over(self, members: Sequence[Member]) -> bool:
        """Have a guardian undo these members when it can. Return whether one will."""
        self.wants_guardian = True
        self.guard()
        self.add_facts(finish=None, only=[member.pid for member in members])
        return self.guardian is not None and self.guardian.hand_over()

    def close(self) -> None:
        if self.guardian:
            self.guardian.__exit__()

    def add_facts(self, **facts: object) -> None:
        self._write(0, **facts)

    def begin(self, member: Member, step: str, **fields: object) -> None:
        self._write(member.pid, pending=step, **fields)

    def end(self, member: Member, state: State, by_us: bool = True) -> None:
        """Record where a process is now. Once somebody else has moved it, it is not ours."""
        is_ours = by_us and state not in (member.home, State.EXITED, State.FAILED)
        self._write(member.pid, pending=None, state=str(state), is_ours=is_ours)

    def rehome(self, member: Member, home: State) -> None:
        """Make an undo take the process to `home`, not back to where it was."""
        self._write(member.pid, home=str(home), is_ours=member.state != home)

    def unfinished(self) -> list[Member]:
        return [member for member in self.members.values() if member.pending or member.is_ours]

    def _write(self, pid: int, **fields: Any) -> None:
        if self.guardian:
            self.guardian.add((pid, fields))
        if not pid:
            self.facts.update(fields)
        elif member := self.members.get(pid):
            for name, value in fields.items():
                setattr(member, name, State(value) if name in ("state", "home") else value)
