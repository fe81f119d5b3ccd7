"""The driver's state machine for one process."""

from contextlib import nullcontext, suppress

from ckptscope.checkpoint.driver import devicemap
from ckptscope.checkpoint.driver.client import Client, check_timeout
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.errors import Error
from ckptscope.interrupts import Deferred


class Process:
    """A CUDA process: running, locked or checkpointed. `pid` may also be one of its threads.

    `backend` is "pipe" or "api". By default it is $CKPTSCOPE_BACKEND, or what suits the driver.
    """

    def __init__(self, pid: int, *, backend: str | None = None) -> None:
        self._client = Client(pid, backend)
        self.pid = self._client.pid

    def __repr__(self) -> str:
        return f"Process({self.pid})"

    def state(self) -> str:
        """`running`, `locked`, `checkpointed`, or a rarer state of newer drivers."""
        return self._client.state()

    def lock(self, timeout_ms: int | None = None) -> None:
        """Block new CUDA calls and wait for running work."""
        with Deferred() as interrupt:
            try:
                self._client.lock(check_timeout(timeout_ms), lambda: interrupt.pending is not None)
                return
            except Error as error:
                if interrupt.pending is None:
                    raise
                failure = error
        raise failure  # the signal's handler did not raise

    def checkpoint(self, *, force: bool = False) -> None:
        """Move a locked process's GPU state into its host memory, if that fits or is forced."""
        from ckptscope.checkpoint import steps
        from ckptscope.checkpoint.host import nvml

        is_locked = self.state() == "locked"  # otherwise the driver has the better answer
        gpus = nvml.gpus() if is_locked else []
        if not force:
            steps.check_checkpoint([self._client], gpus)
        with Deferred():
            steps.checkpoint(self._client, gpus)

    def restore(
        self, device_map: devicemap.DeviceMap | None = None, *, force: bool = False, wait: float = 0
    ) -> None:
        """Move it back, leaving the process locked.

        Unless forced, refuse if it would not fit, after waiting up to `wait` seconds for room.
        """
        self._restore(devicemap.parse(device_map), force, wait, then_unlock=False)

    def unlock(self) -> None:
        self._client.act(Action.UNLOCK)

    def toggle(self, *, force: bool = False, wait: float = 0) -> str:
        """Running to checkpointed, or back. Returns the new state.

        The driver's own toggle is not used: it could turn into an unchecked restore.
        """
        if self.state() == "checkpointed":
            self._restore({}, force, wait, then_unlock=True)
            return "running"
        with Deferred():
            self.lock()
            try:
                self.checkpoint(force=force)
            except BaseException:
                with suppress(Error):
                    self._client.release()
                raise
        return "checkpointed"

    def _restore(
        self, pairs: dict[bytes, bytes], force: bool, wait: float, then_unlock: bool
    ) -> None:
        from ckptscope.checkpoint import steps
        from ckptscope.checkpoint.admission import gpuroom
        from ckptscope.checkpoint.driver import results

        state = self.state()
        if pairs and state != "checkpointed":
            raise self._client.failure(Action.RESTORE, results.WRONG_STATE, state)
        # In another state the driver refuses. If a checkpoint slips in first, it has just made
        # the room that this restore needs.
        checked = state == "checkpointed" and not force
        with (
            gpuroom.admitted([self._client], pairs, wait) if checked else nullcontext(),
            Deferred(),
        ):
            steps.restore(self._client, pairs)
            if then_unlock:
                self._client.release()


def undo_our_lock(process: Process) -> None:
    """Unlike `unlock`, this insists, and catches up with a process that does not answer now."""
    process._client.release()
