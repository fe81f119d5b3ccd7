"""Suspend and resume several processes as one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckptscope.checkpoint.driver import devicemap, service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import InUse, NoProcess
from ckptscope.checkpoint.host.log import WARNING, log
from ckptscope.checkpoint.transition import arguments, operations
from ckptscope.checkpoint.transition.observer import Observer, ProgressCallback
from ckptscope.checkpoint.transition.result import Result
from ckptscope.checkpoint.transition.runner import Transition
from ckptscope.errors import UsageError
from ckptscope.text import folder_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threading import Event
    from typing import Any

DEFAULT_TIMEOUT_MS = 10_000
_MOST_ROUNDS = 3  # of suspending processes that began to use CUDA during the round before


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
        self._roots = [self._client_for(pid, backend) for pid in pids]
        if not self._roots:
            raise UsageError("A job needs at least one process.")
        self._clients: list[Client] = []
        self._tree, self._sequential, self._backend = tree, sequential, backend
        self._observer = Observer(progress)
        self.pids: list[int] = []
        if self._looks_at_once:
            self._find_members()
        self.result: Result | None = None
        self.report: list[dict[str, int | str | None]] = []

    def __repr__(self) -> str:
        return f"Job({self.pids})"

    def states(self) -> dict[int, State]:
        """Return the state of each process by its pid, within a second even during a step."""
        from ckptscope.checkpoint import listing

        self._find_members()
        found = listing.states_or_errors(self._clients or self._roots)
        return {pid: listing.state_of(each) for pid, each in found.items()}

    def state(self) -> State:
        """Return the state that all the processes are in, or `State.MIXED` if they differ.

        If any is failed, the job is `State.FAILED`. A tree's members that have exited do not count.
        """
        found = set(self.states().values())
        if self._tree:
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
            self._refuse_newcomers(run)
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
            self._refuse_newcomers(run)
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

        def take_off(run: Transition, amount: int | None) -> None:
            if self._tree:
                run.log.add_facts(fellows=[client.identity for client in self._clients])
            operations.suspend(run, force, keep_context, folder, amount)
            run.check_cancelled()

        with self._transition("suspend", timeout_ms, cancel=cancel) as run, ExitStack() as later:
            take_off(run, amount)
            for _ in range(_MOST_ROUNDS):
                if not (newcomers := self._newcomers(run)):
                    break
                late = self._new_transition(newcomers, "suspend", timeout_ms, cancel=cancel)
                run.members += late.members
                take_off(later.enter_context(late), amount and 0)
            else:
                self._refuse_newcomers(run)
        return run.result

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
        pairs = devicemap.parse(device_map)
        how = {"wait_s": wait, "cancel": cancel, "outlives_members": True}
        if self._tree:
            self._find_strays()
        with self._transition("resume", timeout_ms, **how) as run:
            if self._tree:
                operations.report_lost_fellows(run)
            operations.resume(run, pairs, force, wait, overlap)
        return run.result

    def drop_cache(self) -> None:
        """Have the program empty its cache, which a suspend then neither moves nor keeps.

        That holds until its next request. `Refused` says why it keeps the cache.
        """
        from ckptscope.checkpoint.shim import cache

        self._find_members()
        cache.drop([client for client in self._clients or self._roots if not client.has_exited()])

    def copy_ahead(self, free: int | str) -> None:
        """Copy to host memory, while the job runs, what a park with that `free` would take."""
        from ckptscope.checkpoint.shim import parts

        amount = arguments.to_free(free, keep_context=True) or 0
        with self._transition("copy ahead", DEFAULT_TIMEOUT_MS) as run:
            parts.copy_ahead([member.client for member in run.members], amount)

    @contextmanager
    def suspended(self, timeout_ms: int = DEFAULT_TIMEOUT_MS, *, wait: float = 0) -> Iterator[None]:
        """Keep the job off the GPU during the block. It runs afterwards, however that ends."""
        arguments.wait(wait)
        self.suspend(timeout_ms)
        try:
            yield
        finally:
            self.resume(timeout_ms=timeout_ms, wait=wait)

    def _client_for(self, pid: int, backend: str | None) -> Client:
        return Client(pid, backend)

    def _find_members(self) -> None:
        """A member stays one when it leaves the tree, as it does when its parent dies."""
        known = {client.identity[:2]: client for client in self._clients}
        for root in self._roots:
            below = []
            if self._tree and not root.has_exited():
                for pid in {*service.cuda_descendants(root.pid)} - {os.getpid()}:
                    with suppress(NoProcess):
                        below.append(Client(pid, self._backend))
            if not self._tree or service.find_service_thread(root.pid):
                below.append(root)
            for client in sorted(
                below, key=lambda each: (each is not root, each.started, each.pid)
            ):
                known.setdefault(client.identity[:2], client)
        self._clients = [*known.values()]
        self.pids = [client.pid for client in self._clients or self._roots]

    def _find_strays(self) -> None:
        """Add the processes that were suspended with the tree, and have left it since."""
        from ckptscope.checkpoint.admission import needs

        self._find_members()
        known = {client.identity[:2]: client for client in self._clients}
        for client in self._clients:
            for fellow in needs.fellows(client):
                if not fellow.has_exited():
                    known.setdefault(fellow.identity[:2], fellow)
        self._clients = [*known.values()]

    def _newcomers(self, run: Transition) -> list[Client]:
        """Return the processes of the tree that have begun to use CUDA during the transition."""
        if not self._tree:
            return []
        self._find_members()
        taken = {member.client.identity[:2] for member in run.members}
        return [c for c in self._clients if c.identity[:2] not in taken and not c.has_exited()]

    def _refuse_newcomers(self, run: Transition) -> None:
        for client in self._newcomers(run):
            raise InUse(
                f"Process {client.pid} of the tree began to use CUDA meanwhile. "
                "Try again once the program has finished starting.",
            )

    def _forget_the_dead(self) -> None:
        living = []  # a new list, since another thread may be using the old one
        for client in self._clients:
            if client.has_exited() or not service.find_service_thread(client.pid):
                log(WARNING, "Process %d has exited or left CUDA, and so its job", client.pid)
            else:
                living.append(client)
        self._clients, self.pids = living, [client.pid for client in living] or self.pids

    def _new_transition(
        self, clients: list[Client], verb: str, timeout_ms: int, **how: Any
    ) -> Transition:
        how |= {"sequential": self._sequential, "observer": self._observer}
        return Transition(clients, verb, timeout_ms=timeout_ms or 0, **how)

    @contextmanager
    def _transition(self, verb: str, timeout_ms: int, **how: Any) -> Iterator[Transition]:
        self._find_members()
        if self._tree and not how.get("outlives_members"):
            self._forget_the_dead()
        # Roots that are no members then say why.
        run = self._new_transition(self._clients or self._roots, verb, timeout_ms, **how)
        try:
            with run:
                yield run
        finally:
            self.result = run.result
            self.report = [
                {
                    "pid": m.pid,
                    "state": m.state,
                    "error": m.error,
                    **({"code": m.code} if m.code else {}),
                }
                for m in run.result.members
            ]
            if self._tree:
                self._forget_the_dead()


class NamedJob(Job):
    """A job as a command names it: a pid that is gone is a member that has exited."""

    _looks_at_once = False  # its one operation follows, and looks itself

    def _client_for(self, pid: int, backend: str | None) -> Client:
        try:
            return Client(pid, backend)
        except NoProcess:
            return Client.identified(pid, None, backend)
