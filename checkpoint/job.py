"""Suspend and resume several processes as one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from ckptscope.checkpoint import steps
from ckptscope.checkpoint.admission import gpuroom
from ckptscope.checkpoint.driver import devicemap, service
from ckptscope.checkpoint.driver.client import Client, check_timeout
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.members import Member, Progress, Team
from ckptscope.errors import Error
from ckptscope.interrupts import Deferred

DEFAULT_TIMEOUT_MS = 10_000


class Job:
    """Processes that go off the GPU, and come back, together.

    With `tree`, it takes every CUDA process at or below `pids`. With `sequential`, they are
    checkpointed and restored one at a time. `progress(step, done, total)` is called on the way.
    After each operation, even a failed one, `report` has the `pid`, `state` and `error` of each.
    """

    def __init__(
        self,
        pids: Iterable[int],
        *,
        tree: bool = False,
        sequential: bool = False,
        backend: str | None = None,
        progress: Progress | None = None,
    ) -> None:
        self._clients = [Client(pid, backend) for pid in service.members(pids, tree)]
        self._sequential = sequential
        self._progress = progress
        self.pids = [client.pid for client in self._clients]
        self.report: list[dict[str, int | str | None]] = []

    def __repr__(self) -> str:
        return f"Job({self.pids})"

    def suspend(self, timeout_ms: int = DEFAULT_TIMEOUT_MS, *, force: bool = False) -> None:
        """Lock all, then checkpoint all. On a failure or a signal, put all back as they were."""

        def operation(team: Team) -> None:
            running = team.now("running")
            team.run("lock", running, lambda c: c.lock(team.left_ms(), team.is_interrupted))
            if team.is_well():
                self._checkpoint(team, team.now("locked"), force)
            if not team.is_well():
                self._undo_suspend(team)

        self._operate("suspend", timeout_ms, operation)

    def resume(
        self,
        device_map: devicemap.DeviceMap | None = None,
        *,
        timeout_ms: int = DEFAULT_TIMEOUT_MS,
        force: bool = False,
        wait: float = 0,
    ) -> None:
        """Restore all, then unlock all. If one cannot be restored, all stay suspended."""
        pairs = devicemap.parse(device_map)

        def operation(team: Team) -> None:
            self._restore(team, team.now("checkpointed"), pairs, force, wait)
            if team.now("checkpointed") or team.failures:
                self._checkpoint(team, team.now("locked", was="checkpointed"), force, undoing=True)
                team.run("unlock", team.now("locked", was="checkpointed"), Client.release)
            else:  # after a signal too: this is the quickest way to a consistent state
                team.run("unlock", team.now("locked"), Client.release)

        self._operate("resume", timeout_ms, operation)

    @contextmanager
    def suspended(self, timeout_ms: int = DEFAULT_TIMEOUT_MS, *, wait: float = 0) -> Iterator[None]:
        """Off the GPU during the block, and running after it, also if the block raises."""
        self.suspend(timeout_ms)
        try:
            yield
        finally:
            self.resume(timeout_ms=timeout_ms, wait=wait)

    def _operate(self, verb: str, timeout_ms: int, operation: Callable[[Team], None]) -> None:
        with Deferred() as interrupt:
            team = Team(self._clients, check_timeout(timeout_ms), interrupt, self._progress)
            try:
                team.survey()
                if team.is_well():
                    operation(team)
            finally:
                self.report = team.report()
        if team.failures:
            raise team.failure(verb)
        if team.now("running" if verb == "suspend" else "checkpointed"):
            raise Error(f"The {verb} was interrupted by a signal. Run it again.")

    def _checkpoint(
        self, team: Team, members: Sequence[Member], force: bool, undoing: bool = False
    ) -> None:
        with team.noting_failure():
            gpus = nvml.gpus() if members else []
            if not force:
                steps.check_checkpoint([member.client for member in members], gpus)
            team.run(
                "checkpoint",
                members,
                lambda client: steps.checkpoint(client, gpus),
                self._sequential,
                go_on=lambda: undoing or team.is_well(),
            )

    def _restore(
        self,
        team: Team,
        members: Sequence[Member],
        pairs: dict[bytes, bytes],
        force: bool = False,
        wait: float = 0,
        undoing: bool = False,
    ) -> None:
        with team.noting_failure(), ExitStack() as room:
            if members and not force:
                clients = [member.client for member in members]
                give_up = None if undoing else team.is_interrupted
                room.enter_context(gpuroom.admitted(clients, pairs, wait, give_up))
            team.run(
                "restore",
                members,
                lambda client: steps.restore(client, pairs),
                self._sequential,
                go_on=lambda: undoing or not team.failures,
            )

    def _undo_suspend(self, team: Team) -> None:
        # One by one: if some of the room has been taken, those that still fit come back.
        for member in team.now("checkpointed"):
            if member.was != "checkpointed":
                self._restore(team, [member], {}, undoing=True)
        team.run("unlock", team.now("locked", was="running"), Client.release)
