"""Suspend and resume several processes as one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ckptscope.checkpoint.coordination.guardian import Guardian
from ckptscope.checkpoint.driver import devicemap
from ckptscope.checkpoint.driver.client import Client, Identity
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import NoProcess
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.transition import arguments
from ckptscope.checkpoint.transition.observer import Observer, ProgressCallback
from ckptscope.checkpoint.transition.requests import Resume, Suspend
from ckptscope.checkpoint.transition.result import Result
from ckptscope.checkpoint.transition.roster import Roster
from ckptscope.checkpoint.transition.rounds import Rounds
from ckptscope.checkpoint.transition.runner import Transition
from ckptscope.errors import UsageError
from ckptscope.text import folder_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threading import Event
    from typing import Any

DEFAULT_TIMEOUT_MS = 10_000
_YEAR_S = 365 * 86400.0


class Job:
    """Processes that go off the GPU, and come back, together.

    With `tree`, the job is every CUDA process at or below `pids`, found anew for each operation.
    With `sequential`, they are checkpointed and restored one at a time. `progress(step, done,
    total)` is called on the way.

    Each operation holds all the processes, and can be repeated safely. `timeout_ms` is its deadline
    for other clients to finish and for the processes to answer and to lock; 0 is none. Setting the
    event `cancel`, from any thread, makes it undo its steps and raise `Cancelled`. Afterwards, even
    after a failure, `result` describes it, and `report` has the `pid`, `state` and `error` of each.
    """

    _looks_at_once = True

    def __init__(
        self,
        pids: Iterable[int],
        *,
        tree: bool = False,
        sequential: bool = False,
        backend: str | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        if isinstance(pids, str | bytes) or not isinstance(pids, Iterable):
            raise UsageError(f"Give a job's pids as a list, such as [4121], and not as {pids!r}.")
        if not (roots := [self._client_for(pid, backend) for pid in pids]):
            raise UsageError("A job needs at least one process.")
        self._roster, self._sequential = Roster(roots, tree, backend), sequential
        self._observer = Observer(progress)
        if self._looks_at_once:
            self._roster.look()
        self.result: Result | None = None
        self.report: list[dict[str, int | str | None]] = []

    @property
    def pids(self) -> list[int]:
        """Its members, as they were last seen."""
        return self._roster.pids

    def __repr__(self) -> str:
        return f"Job({self.pids})"

    def states(self) -> dict[int, State]:
        """Return the state of each process by its pid, within a second even during a step."""
        from ckptscope.checkpoint import listing

        return listing.states(self._roster.look())

    def state(self) -> State:
        """Return the state that all the processes are in, or `State.MIXED` if they differ.

        If any is failed, the job is `State.FAILED`. A tree's members that have exited do not count.
        """
        found = set(self.states().values())
        if self._roster.is_tree:
            found = found - {State.EXITED} or found
        if State.FAILED in found:
            return State.FAILED
        return found.pop() if len(found) == 1 else State.MIXED

    def lock(self, timeout_ms: int = DEFAULT_TIMEOUT_MS, *, cancel: Event | None = None) -> Result:
        """Lock all the running processes at once, or none. They stay locked afterwards.

        This lets the jobs of several hosts all lock before any is suspended. `unlock` rolls it
        back. See `locked` for a lock that ends with its caller.
        """
        with self._transition("lock", timeout_ms, cancel=cancel) as run:
            run.lock(run.among(State.RUNNING))
            run.check_cancelled()
            self._roster.refuse_newcomers(run.members)
        return run.result

    def unlock(self, timeout_ms: int = DEFAULT_TIMEOUT_MS) -> Result:
        """Let the locked processes run again. Suspended ones need `resume`, and are refused."""
        from ckptscope.checkpoint.driver import results

        with self._transition("unlock", timeout_ms, outlives_members=True) as run:
            for member in run.among(State.PARKED, State.CHECKPOINTED):
                raise results.not_locked(member.pid, member.state)
            run.let_run(run.among(State.LOCKED))
        return run.result

    @contextmanager
    def locked(
        self, timeout_ms: int = DEFAULT_TIMEOUT_MS, *, cancel: Event | None = None
    ) -> Iterator[None]:
        """Keep the job locked and held during the block, in which it may be suspended.

        If the block raises or this process dies, the job goes back to how it was. Otherwise a
        suspended job stays suspended, and one that is still locked runs again.
        """
        with self._transition("lock", timeout_ms, cancel=cancel) as run:
            run.lock(ours := run.among(State.RUNNING))
            self._roster.refuse_newcomers(run.members)
            run.delegate()
            with run.signals_let_through():
                yield
            if not run.is_in_fork():
                run.refresh(run.members)
                run.let_run([member for member in ours if member.state == State.LOCKED])

    def suspend(
        self,
        timeout_ms: int = DEFAULT_TIMEOUT_MS,
        *,
        force: bool = False,
        keep_context: bool = False,
        free: int | str | None = None,
        store: str | os.PathLike[str] | None = None,
        cancel: Event | None = None,
    ) -> Result:
        """Lock all the processes, then checkpoint all. On a failure, put all back as they were.

        Unless `force` is given, `NoRoom` is raised if the images would not fit in host memory.
        With `keep_context`, processes on the direct path are parked instead: their memory leaves
        the GPU and their contexts stay. With `free` too, in bytes or as text such as "8GiB", only
        about that much leaves: what is cheapest to bring back. With `store`, the images go to that
        folder.
        """
        amount = arguments.to_free(free, keep_context)
        folder = None if store is None else os.path.abspath(folder_name(store))
        with self._operation("suspend", timeout_ms, cancel=cancel) as rounds:
            rounds.carry_out(Suspend(bool(force), bool(keep_context), folder, amount))
        return rounds.first.result

    def resume(
        self,
        device_map: devicemap.DeviceMap | None = None,
        *,
        timeout_ms: int = DEFAULT_TIMEOUT_MS,
        force: bool = False,
        wait: float = 0,
        overlap: bool = False,
        cancel: Event | None = None,
    ) -> Result:
        """Restore all the processes, then unlock all. If one cannot be restored, none is.

        Unless `force` is given, `NoRoom` is raised if they do not fit within `wait` seconds.
        With `overlap`, parked ones do not wait until all fits, but take GPU memory as another job
        gives it back, for up to 30 s of `wait`.
        `device_map` names other GPUs, as `"OLD=NEW,…"` or as a dict of UUIDs. If some processes
        have died or are ruined, the others run, and then `NoProcess` or `Ruined` is raised.
        """
        request = Resume(devicemap.parse(device_map), bool(force), wait, overlap)
        how = {"wait_s": wait, "cancel": cancel, "outlives_members": True}
        with self._operation("resume", timeout_ms, **how) as rounds:
            rounds.carry_out(request)
        return rounds.first.result

    def drop_cache(self) -> None:
        """Have the program empty its cache, which a suspend then neither moves nor keeps.

        That holds until its next request. `Refused` says why it keeps the cache.
        """
        from ckptscope.checkpoint.shim import cache

        cache.drop([client for client in self._roster.look() if not client.has_exited()])

    def copy_ahead(self, free: int | str) -> None:
        """Copy to host memory, while the job runs, what a park with that `free` would take."""
        from ckptscope.checkpoint.shim import parts

        amount = arguments.to_free(free, keep_context=True) or 0
        with self._transition("copy ahead", DEFAULT_TIMEOUT_MS) as run:
            parts.copy_ahead([member.client for member in run.members], amount)

    @contextmanager
    def suspended(self, timeout_ms: int = DEFAULT_TIMEOUT_MS, *, wait: float = 0) -> Iterator[None]:
        """Keep the job off the GPU during the block. It runs afterwards, even if we are killed."""
        clients = [*self._roster.roots, *self._roster.look()]
        how = (
            bool(self._roster.is_tree),
            bool(self._sequential),
            float(min(arguments.wait(wait), _YEAR_S)),
        )
        with Guardian(_resume_for_the_dead, [client.identity for client in clients], *how):
            self.suspend(timeout_ms)
            try:
                yield
            finally:
                self.resume(timeout_ms=timeout_ms, wait=wait)

    def _client_for(self, pid: int, backend: str | None) -> Client:
        return Client(pid, backend)

    @contextmanager
    def _operation(self, verb: str, timeout_ms: int, **how: Any) -> Iterator[Rounds]:
        how |= {"sequential": self._sequential, "observer": self._observer}
        rounds = Rounds(self._roster, verb, timeout_ms=timeout_ms or 0, **how)
        try:
            with rounds:
                yield rounds
        finally:
            self.result = rounds.first.result
            self.report = [
                {
                    "pid": m.pid,
                    "state": m.state,
                    "error": m.error,
                    **({"code": m.code} if m.code else {}),
                }
                for m in self.result.members
            ]

    @contextmanager
    def _transition(self, verb: str, timeout_ms: int, **how: Any) -> Iterator[Transition]:
        with self._operation(verb, timeout_ms, **how) as rounds:
            yield rounds.first


def _resume_for_the_dead(
    identities: list[Identity], tree: bool, sequential: bool, wait: float
) -> None:
    """A guardian runs this for a client that died inside `Job.suspended`."""
    living = [pid for pid, started, _ in identities if procfs.is_alive(pid, started)]
    job = Job(living, tree=tree, sequential=sequential, backend=identities[0][2])
    job.resume(timeout_ms=0, wait=wait)


class NamedJob(Job):
    """A job as a command names it: a pid that is gone is a member that has exited."""

    _looks_at_once = False  # its one operation follows, and looks itself

    def _client_for(self, pid: int, backend: str | None) -> Client:
        try:
            return Client(pid, backend)
        except NoProcess:
            return Client.identified(pid, None, backend)
