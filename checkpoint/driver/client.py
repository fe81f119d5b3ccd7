"""Send one process the driver's commands, by either backend. Nothing here checks for room."""

from __future__ import annotations

import time
from collections.abc import Mapping

from ckptscope.checkpoint.driver import backends, marks, service
from ckptscope.checkpoint.driver.pipe import PATIENCE_S, Connection, GiveUp
from ckptscope.checkpoint.driver.protocol import SHIM_LIBRARY, Action, Op, command, state_name
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import DriverError, NoProcess, Overdue, Unreachable
from ckptscope.checkpoint.host import procfs
from ckptscope.errors import UsageError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.driver.control import ShimStatus

GRACE_S = 1.0  # how long the driver may outlast a lock's timeout before we stop waiting


def check_timeout(timeout_ms: int | None) -> int:
    if not 0 <= (timeout_ms or 0) < 1 << 32:
        raise UsageError("The timeout must be from 0 to 4294967295 ms.")
    return timeout_ms or 0


class Client:
    def __init__(self, pid: int, backend: str | None = None) -> None:
        self._backend = backends.requested(backend)
        self.pid = procfs.process_of(pid)
        self.started = self._start_time()
        self.patience_s = PATIENCE_S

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
        """A lock that we stop waiting for is undone when it lands."""
        deadline = time.monotonic() + timeout_ms / 1000 + GRACE_S

        def is_over() -> bool:
            return bool(timeout_ms and time.monotonic() > deadline) or bool(give_up and give_up())

        try:
            result, state = self._ask(Action.LOCK, timeout_ms, {}, is_over)
        except Overdue as overdue:
            if not overdue.sent:
                raise
            self._unlock_later()
            raise Unreachable(
                f"Cannot lock {self.pid}: the driver is still waiting for its kernels. If that "
                "lock succeeds later, it is undone at once. Try again when the kernels have ended."
            ) from None
        if result:
            raise self.failure(Action.LOCK, result, state)

    def release(self) -> None:
        """Unlock, and insist: for a process that must not stay locked because of us."""
        try:
            self.act(Action.UNLOCK)
        except DriverError as error:
            if error.state != "locked":
                raise
            self.act(Action.UNLOCK)
        except NoProcess:
            raise
        except Unreachable as error:
            self._unlock_later()
            raise Unreachable(f"{error} It will be unlocked as soon as it answers.") from None

    def refined(self, state: State, shim: ShimStatus | None) -> State:
        """Return what the driver's `state` comes to, given what the shim knows."""
        if shim and state == State.LOCKED and shim.direct.parked:
            return State.PARKED
        if shim and state == State.CHECKPOINTED and shim.guard.ruined:
            return State.FAILED
        return state

    def mark_ruined(self, is_ruined: bool = True) -> None:
        """Tell every client. The driver itself goes on calling a ruined process checkpointed."""
        marks.set_flag(self._reply_pipe(), is_ruined)

    def shim(
        self, give_up: GiveUp | None = None, orders: Mapping[str, str] | None = None
    ) -> ShimStatus | None:
        """None also where we may not use the pipe to ask."""
        if self.backend != "pipe" or SHIM_LIBRARY not in procfs.read(f"/proc/{self.pid}/maps"):
            return None
        from ckptscope.checkpoint.driver import control

        return control.ask_shim(self.pid, orders, give_up)

    def failure(self, action: Action | None, result: int, state: str) -> DriverError:
        from ckptscope.checkpoint.driver import results

        return results.explain(self.pid, action, result, state)

    def check_same_process(self) -> None:
        if self._start_time() != self.started:
            raise NoProcess(f"Process {self.pid} has exited.")

    def _unlock_later(self) -> None:
        from ckptscope.checkpoint.driver import deferred_unlock

        deferred_unlock.unlock_later(self)

    def _reply_pipe(self) -> str:
        thread = service.find_service_thread(self.pid)
        return f"/proc/{self.pid}/fd/{thread.read_fd}" if thread else ""

    def _named(self, number: int) -> State:
        state = State(state_name(number))
        if state == State.CHECKPOINTED and marks.has_flag(self._reply_pipe()):
            return State.FAILED
        return state

    def _start_time(self) -> int | None:
        found = procfs.stat(self.pid)
        return found.started if found else None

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
