"""Take a step on several processes, with the checks before it, and undo steps from the journal."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import (
    Busy,
    DriverError,
    DriverTimedOut,
    LockPending,
    NoProcess,
    NoRoom,
    NotCuda,
    Overdue,
    OwnerAway,
    Ruined,
    WrongState,
)
from ckptscope.checkpoint.host.log import DEBUG, log
from ckptscope.checkpoint.transition import parallel, ranks, steps
from ckptscope.checkpoint.transition.journal import Journal, Undo
from ckptscope.checkpoint.transition.member import Member
from ckptscope.checkpoint.transition.observer import Observer
from ckptscope.checkpoint.transition.requests import Request
from ckptscope.errors import Error

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.admission.needs import Circumstances
    from ckptscope.checkpoint.transition.steps import StepName

_COPYING = ("park", "checkpoint", "restore")
_RETRY_S = 0.1
_CATCH_UP_S = 0.005  # ranks run for this long between two tries at locking them
_ANSWER_S = 1.0  # an undo leaves a process that takes longer to the guardian
AWAY = (State.PARKED, State.CHECKPOINTED)


class Stepper:
    """The steps of a transition, on processes that are held already.

    Each step runs on all the given members, and then raises its first failure, if it had any.
    """

    def __init__(self, journal: Journal, observer: Observer | None = None) -> None:
        self.journal = journal
        self.members = [*journal.members.values()]
        self.observer = observer or Observer()
        self.failures: list[Exception] = []
        self.losses: list[Exception] = []  # deaths and ruin that did not stop the others
        self.seconds: dict[str, float] = {}
        self._is_undoing = self._is_aborted = False

    def among(self, *states: str) -> list[Member]:
        return [member for member in self.members if member.state in states]

    def is_cancelled(self) -> bool:
        return self._is_aborted

    def check_cancelled(self) -> None:
        """Raise `Cancelled` if the transition has been told to stop."""

    def commit_to(self, request: Request) -> None:
        """If we die from here on, a guardian finishes the request rather than undo it."""
        self.journal.write(request)

    def count(self, step: str, seconds: float) -> None:
        self.seconds[step] = self.seconds.get(step, 0) + seconds

    def blame(self, member: Member, error: Exception) -> bool:
        """Record a member's failure. Return whether the others go on without it."""
        member.error = member.error or error
        is_loss = self.journal.facts.outlives_members and isinstance(error, NoProcess | Ruined)
        (self.losses if is_loss else self.failures).append(error)
        return bool(is_loss)

    def lock(self, members: Sequence[Member], timeout_ms: int | None = None) -> None:
        """Lock the processes at once. Ranks that share memory are let go and tried again."""
        if not ranks.share_memory(members, self.is_cancelled):
            return self._lock_once(members, timeout_ms or 0)
        known = len(self.failures)
        for try_ms in ranks.lock_timeouts(timeout_ms or 0):
            self._forgive(members, known)
            try:
                return self._lock_once([m for m in members if m.state != State.EXITED], try_ms)
            except DriverTimedOut:
                if not all(isinstance(error, DriverTimedOut) for error in self.failures[known:]):
                    raise
            self.unlock([m for m in members if m.state == State.LOCKED and m.was == State.RUNNING])
            self.check_cancelled()
            time.sleep(_CATCH_UP_S)
        raise self.failures[known]

    def checkpoint(self, members: Sequence[Member], force: bool = False) -> None:
        if not members:
            return
        from ckptscope.checkpoint.admission import gpuroom, hostroom, imports
        from ckptscope.checkpoint.host import nvml

        # In any other state, the driver has the better answer.
        clients = [m.client for m in members if m.state in (State.LOCKED, State.PARKED)]
        # All of them first: the owner of shared memory must not be checkpointed alone either.
        imports.check(ranks.statuses([m for m in members if m.client in clients], lambda: False))
        gpus = nvml.gpus() if clients else []
        with ExitStack() as room:
            if not force:
                gpuroom.check_workspace(clients, gpus)
                self._admit(room, hostroom.admitted(clients, gpus, self._gives_up_waiting))
            self.journal.write(self.journal.facts._replace(gpus=tuple(map(tuple, gpus))))
            self._step(
                "checkpoint",
                members,
                lambda m: steps.checkpoint(m.client, gpus, self.circumstances(m)),
            )

    def park(self, members: Sequence[Member], free: Mapping[int, int] | None = None) -> None:
        """`free` has the bytes that each process is to give back, if not all."""

        def park_one(member: Member) -> None:
            amount = None if free is None else free[member.pid]
            steps.park(member.client, amount, self.circumstances(member))

        self._step("park", members, park_one)

    def refill_as_room_comes(self, members: Sequence[Member], seconds: float) -> None:
        """Restore while another job leaves the GPU. Parked processes take each piece that it frees.

        The driver's own restore cannot wait like that, so others wait until all of them fit.
        """
        if all(m.state == State.PARKED and steps.await_room(m.client, seconds) for m in members):
            self._step("restore", members, lambda m: steps.restore(m.client, m.state, {}, False))
        else:
            self.restore(members, wait_s=seconds)

    def choose_store(self, members: Sequence[Member], folder: str) -> None:
        """Have the processes' images go to a store. `store` completes that after the checkpoint."""
        from ckptscope.checkpoint.shim import store

        self.run("query", members, lambda member: steps.check_can_store(member.client))
        self.journal.start_guardian()
        self.journal.write(self.journal.facts._replace(chose_store=True))
        for member in members:
            member.has_store = True
        self.run("query", members, lambda member: store.choose(member.pid, folder))

    def store(self, members: Sequence[Member]) -> None:
        from ckptscope.checkpoint.shim import store

        self._step("store", members, lambda member: store.finish(member.pid))

    def restore(
        self,
        members: Sequence[Member],
        pairs: Mapping[bytes, bytes] | None = None,
        force: bool = False,
        wait_s: float = 0,
    ) -> None:
        """Restore the processes if all fit, waiting up to `wait_s` for that."""
        deadline = time.monotonic() + wait_s
        while members:
            known = len(self.failures)
            try:
                return self._restore_once(members, dict(pairs or {}), force, deadline)
            except NoRoom:  # the shim saw less room than we did, and can be asked again
                others = [e for e in self.failures[known:] if not isinstance(e, NoRoom)]
                if others or time.monotonic() >= deadline:
                    raise
                if self._gives_up_waiting():
                    self.check_cancelled()
                    raise
            except NoProcess:
                if self.failures[known:] or not self.journal.facts.outlives_members:
                    raise
                self.refresh(members)  # one died before the step, and the rest go on
                if all(member.state != State.EXITED for member in members):
                    raise
            self._forgive(members, known)
            members = [member for member in members if member.state in AWAY]
            time.sleep(_RETRY_S)

    def unlock(self, members: Sequence[Member]) -> None:
        """An importer may have to wait for its owner's unlock, so those that do are tried again."""
        known, before = len(self.failures), None
        while True:
            try:
                return self._step("unlock", members, lambda member: steps.unlock(member.client))
            except OwnerAway:
                left = [m for m in members if m.state in (State.LOCKED, State.PARKED)]
                if left == before or not all(
                    isinstance(e, OwnerAway) for e in self.failures[known:]
                ):
                    raise
            self._forgive(members, known)
            members = before = left

    def let_run(self, members: Sequence[Member]) -> None:
        """Unlock the processes, and insist: from here on, an undo too leads to running."""
        if members:
            self.journal.start_guardian()
        for member in members:
            self.journal.rehome(member, State.RUNNING)
        self.unlock(members)

    def undo(self, members: Sequence[Member] | None = None) -> None:
        """Take back our own steps, as far as can be. Failures are recorded, not raised.

        A process that does not answer is left with a pending step, for the guardian.
        """
        self.journal.write(Undo())
        self._is_undoing = True
        try:
            members = self.journal.unfinished() if members is None else members
            self._attempt(self.refresh, [m for m in members if m.pending in (None, "delegated")])
            self._take_home([m for m in members if m.is_ours and not m.pending])
            if self.journal.facts.chose_store:
                from ckptscope.checkpoint.shim import store

                for member in self.members:
                    if not member.pending:
                        store.cancel(member.pid)
        finally:
            self._is_undoing = False

    def refresh(self, members: Sequence[Member]) -> None:
        """Learn where the processes are. One that somebody else has moved is no longer ours."""

        def look(member: Member) -> None:
            is_delegated, deadline = member.pending == "delegated", time.monotonic() + _ANSWER_S
            try:
                state = steps.observe(member.client, member.client.when_busy(deadline))
            except (NoProcess, NotCuda):
                self.journal.end(member, State.EXITED)
                raise
            except Exception:
                self.journal.begin(member, member.pending or "query")
                raise
            self.journal.end(
                member, state, is_delegated or (member.is_ours and state == member.state)
            )

        self.run("query", members, look)

    def circumstances(self, member: Member) -> Circumstances:
        """Return what the record of a suspended process says besides its size."""
        from ckptscope.checkpoint.admission.needs import Circumstances

        return Circumstances(member.applied_map, self.journal.facts.tree)

    def run(
        self, name: StepName, members: Sequence[Member], work: Callable[[Member], None]
    ) -> None:
        """Do `work` for each member, at once unless it copies memory in a sequential job."""
        if not members:
            return
        known = len(self.failures)
        in_turn = self.journal.facts.sequential and name in _COPYING
        width = 1 if in_turn else parallel.widest(len(members))
        # Those who must wait their turn are spared a step that would only be undone.
        stops_early = width < len(members) and name not in ("query", "unlock")

        def attempt(member: Member) -> None:
            if stops_early and len(self.failures) > known and not self._is_undoing:
                return
            try:
                work(member)
            except Exception as error:  # whatever it is, the undo must still run
                if isinstance(error, NoProcess):
                    member.state = State.EXITED
                self.blame(member, error)

        def tell(done: int) -> None:
            with suppress(Exception):  # a broken display must not leave a job half locked
                self.observer.progress(name, done, len(members))

        def abort() -> None:
            self._is_aborted = True

        if name == "query" and len(members) == 1:  # harmless to interrupt, so it needs no thread
            attempt(members[0])
            tell(1)
        else:
            parallel.for_each(members, attempt, width, tell, abort)
        if failures := self.failures[known:]:
            if not self._is_undoing and isinstance(failures[0], Busy | LockPending):
                self.check_cancelled()
            raise failures[0]

    def _lock_once(self, members: Sequence[Member], timeout_ms: int) -> None:
        self._step("lock", members, lambda m: steps.lock(m.client, timeout_ms, self.is_cancelled))

    def _forgive(self, members: Sequence[Member], known: int) -> None:
        """Forget all but the first `known` failures, since their step is tried again."""
        for member in members:
            member.error = None if member.error in self.failures[known:] else member.error
        del self.failures[known:]

    def _gives_up_waiting(self) -> bool:
        return (
            self.is_cancelled() and not self._is_undoing and self.journal.facts.undo_wait_s is None
        )

    def _admit(self, room: ExitStack, admission: AbstractContextManager[object]) -> None:
        began = time.monotonic()
        try:
            room.enter_context(admission)
        except (NoRoom, Busy):
            if self._gives_up_waiting():
                self.check_cancelled()
            raise
        finally:
            self.count("wait", time.monotonic() - began)

    def _restore_once(
        self, members: Sequence[Member], pairs: dict[bytes, bytes], force: bool, deadline: float
    ) -> None:
        from ckptscope.checkpoint.admission import gpuroom, preconditions
        from ckptscope.checkpoint.host import nvml

        away = [member.client for member in members if member.state in AWAY]
        preconditions.check_map_is_supported(away if pairs else [])
        with ExitStack() as room:
            room.enter_context(nvml.kept_open())
            if away and not force:
                wait_s = max(0, deadline - time.monotonic())
                self._admit(room, gpuroom.admitted(away, pairs, wait_s, self._gives_up_waiting))
            checkpointed = [m.client for m in members if m.state == State.CHECKPOINTED]
            room.enter_context(preconditions.driver_initialised(checkpointed))
            self._step(
                "restore",
                members,
                lambda m: steps.restore(m.client, m.state, pairs, force),
                device_map=pairs,
            )

    def _step(
        self,
        step: StepName,
        members: Sequence[Member],
        act: Callable[[Member], None],
        device_map: Mapping[bytes, bytes] | None = None,
    ) -> None:
        during, after = steps.STATES[step]

        def take(member: Member) -> None:
            began = time.monotonic()
            self.journal.begin(member, step, device_map)
            member.announce(
                State.RESTORING if member.state == State.PARKED and not during else during
            )
            try:
                act(member)
            except Exception as error:
                self._record_failure(member, error)
                raise
            else:
                self.journal.end(member, after or member.state, member.is_ours or bool(after))
            finally:
                if not member.pending:
                    member.announce(None)
                seconds = time.monotonic() - began
                member.seconds[step] = member.seconds.get(step, 0) + seconds
                log(DEBUG, "%s of %d: %.3f s, now %s", step, member.pid, seconds, member.state)

        if not members:
            return
        self.journal.start_guardian()
        began = time.monotonic()
        try:
            self.run(step, members, take)
        finally:
            self.count(step, seconds := time.monotonic() - began)
        if not self._is_undoing:
            self.observer.step_ended(step, seconds)

    def _record_failure(self, member: Member, error: Exception) -> None:
        """Log where a failed step left the process. If we cannot know, the step stays pending."""
        if isinstance(error, NoProcess):
            self.journal.end(member, State.EXITED)
        elif isinstance(error, DriverError):
            state = State(error.state)
            is_foreign = isinstance(error, WrongState) and state != member.state
            by_us = not is_foreign and (member.is_ours or state != member.state)
            self.journal.end(member, state, by_us)
        elif isinstance(error, Overdue) and not error.sent:
            self.journal.end(member, member.state, member.is_ours)
        elif not isinstance(error, Overdue | LockPending):
            with suppress(Error, OSError):
                client: Client = member.client
                state = steps.observe(client, client.when_busy(time.monotonic() + _ANSWER_S))
                self.journal.end(member, state, member.is_ours or state != member.state)

    def _attempt(self, step: Callable[..., None], members: Sequence[Member], **how: object) -> None:
        try:
            step(members, **how)
        except Exception as error:
            if error not in self.failures:
                self.failures.append(error)
                for member in members:
                    member.error = member.error or error

    def _take_home(self, members: Sequence[Member]) -> None:
        def those(states: Sequence[State], homes: Sequence[State]) -> list[Member]:
            able = (m for m in members if m.is_ours and not m.pending)
            return [m for m in able if m.state in states and m.home in homes]

        on_gpu, locked = (State.RUNNING, State.LOCKED), [State.LOCKED]
        self._attempt(self.checkpoint, those(locked, [State.CHECKPOINTED]))
        self._attempt(self.park, those(locked, [State.PARKED]))
        # One by one: if some of the room has been taken, those that still fit come back.
        deadline = time.monotonic() + (self.journal.facts.undo_wait_s or 0)
        for member in those(AWAY, on_gpu):
            self._attempt(self.restore, [member], wait_s=max(0, deadline - time.monotonic()))
        # What could not leave the GPU again runs, rather than stay locked.
        self._attempt(self.let_run, those(locked, (State.RUNNING, *AWAY)))
