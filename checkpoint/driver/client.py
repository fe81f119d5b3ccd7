"""Send one process the driver's commands, by either backend. Nothing here checks for room."""

from __future__ import annotations

import time
from collections.abc import Mapping

from ckptscope.checkpoint.driver import backends, liveness, service
from ckptscope.checkpoint.driver.pipe import PATIENCE_S, Connection, GiveUp
from ckptscope.checkpoint.driver.protocol import Action, Op, command, state_name
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import DriverError, LockPending, NoProcess, Overdue
from ckptscope.checkpoint.host import marks, procfs

GRACE_S = 1.0  # how long the driver may outlast a lock's timeout before we stop waiting
_STARVED_S = 5.0

Identity = tuple[int, int | None, str | None]  # a pid, its start time, and the backend


class Client:
    def __init__(self, pid: int, backend: str | None = None) -> None:
        self._backend = backends.requested(backend)
        self.pid = procfs.process_of(pid)
        self.started = procfs.start_time(self.pid)
        self.patience_s = PATIENCE_S

    @classmethod
    def identified(cls, pid: int, started: int | None, backend: str | None = None) -> Client:
        """Return the client for an `identity`. That process may have exited since."""
        client = cls.__new__(cls)
        client.pid, client.started, client.patience_s = pid, started, PATIENCE_S
        client._backend = backends.requested(backend)
        return client

    @property
    def identity(self) -> Identity:
        """What tells this process from a later one with its pid, and how we reach it."""
        return self.pid, self.started, self._backend

    @property
    def backend(self) -> str:
        self._backend = self._backend or backends.choose(self.pid)
        return self._backend

    def state(self, give_up: GiveUp | None = None) -> State:
        """Return the driver's state, or `failed` if we saw it ruined. This waits behind a step."""
        result, state = self._ask(None, 0, {}, give_up)
        if result:
            raise self.failure(None, result, state)
        return state

    def act(self, action: Action, pairs: Mapping[bytes, bytes] | None = None) -> None:
        """Checkpoint, restore or unlock. The driver cannot cancel these, so we wait."""
        result, state = self._ask(action, 0, pairs or {}, None)
        if result:
            raise self.failure(action, result, state)

    def lock(self, timeout_ms: int, give_up: GiveUp | None = None) -> None:
        """Lock the process. After `LockPending`, the lock may still land."""
        deadline = time.monotonic() + timeout_ms / 1000 + GRACE_S

        def is_over() -> bool:
            return bool(timeout_ms and time.monotonic() > deadline) or bool(give_up and give_up())

        try:
            result, state = self._ask(Action.LOCK, timeout_ms, {}, is_over)
        except Overdue as overdue:
            if not overdue.sent:
                raise
            raise LockPending(
                f"Cannot lock {self.pid}: the driver is still waiting for its kernels. If that "
                "lock succeeds later, it is undone at once. Try again when they have ended.",
                options=["timeout"],
            ) from None
        if result:
            raise self.failure(Action.LOCK, result, state)

    def when_busy(self, deadline: float) -> GiveUp:
        """Return a `give_up` for a query, which ends it at `deadline` if the process is in a step.

        A service thread that wants a core and gets none is not in a step, and is given longer.
        """
        thread = service.find_service_thread(self.pid)
        tid = thread.tid if thread else None
        ticks = liveness.alive(self.pid, tid).cpu_ticks
        if self.backend == "api":  # loading libcuda is no part of the wait
            from ckptscope.checkpoint.driver import c_api

            began = time.monotonic()
            c_api.library()
            deadline += time.monotonic() - began

        def is_busy() -> bool:
            if (overdue_s := time.monotonic() - deadline) < 0:
                return False
            now = liveness.alive(self.pid, tid)
            return now.state != "R" or now.cpu_ticks > ticks + 1 or overdue_s > _STARVED_S

        return is_busy

    def mark_ruined(self, is_ruined: bool = True) -> None:
        """Tell every client. The driver itself goes on calling a ruined process checkpointed."""
        marks.set_flag(self._reply_pipe(), is_ruined)

    def failure(self, action: Action | None, result: int, state: str) -> DriverError:
        from ckptscope.checkpoint.driver import results

        return results.explain(self.pid, action, result, state)

    def check_same_process(self) -> None:
        if self.started is None:
            raise procfs.no_such_process(self.pid)
        if procfs.start_time(self.pid) != self.started:
            raise NoProcess(f"Process {self.pid} has exited.")

    def has_exited(self) -> bool:
        return not procfs.is_alive(self.pid, self.started)

    def _reply_pipe(self) -> str:
        thread = service.find_service_thread(self.pid)
        return f"/proc/{self.pid}/fd/{thread.read_fd}" if thread else ""

    def _named(self, number: int) -> State:
        state = State(state_name(number))
        if state == State.CHECKPOINTED and marks.has_flag(self._reply_pipe()):
            return State.FAILED
        return state

    def _ask(
        self,
        action: Action | None,
        timeout_ms: int,
        pairs: Mapping[bytes, bytes],
        give_up: GiveUp | None,
    ) -> tuple[int, State]:
        self.check_same_process()
        if self.backend == "api":
            from ckptscope.checkpoint.driver import c_api

            if action is None:
                result, state = c_api.state(self.pid, give_up)
            else:
                result, state = c_api.act(self.pid, action, timeout_ms, pairs, give_up)
            return result, self._named(state)
        op = Op.GET_STATE if action is None else Op.ACTION
        with Connection(self.pid, give_up, self.patience_s) as connection:
            self.check_same_process()  # from here on the descriptors tie us to it
            result, state, _ = connection.ask(
                command(op, action or 0, timeout_ms, [*pairs.items()])
            )
        return result, self._named(state)
