"""The driver's state machine for one process."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.transition import operations
from ckptscope.checkpoint.transition.requests import OneStep, Resume, Suspend
from ckptscope.checkpoint.transition.runner import Transition

TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import PathLike
    from threading import Event
    from typing import Any

    from ckptscope.checkpoint.driver.devicemap import DeviceMap
    from ckptscope.checkpoint.shim.overview import Status
    from ckptscope.checkpoint.shim.prepare import Prepared
    from ckptscope.checkpoint.transition.result import Result


class Process:
    """A CUDA process, named by its pid or by that of one of its threads.

    `backend` is "pipe" or "api". By default it is $CKPTSCOPE_BACKEND, or what suits the driver.

    Each method that changes the process holds it meanwhile, and waits for any other ckptscope
    client that has it. Setting the event `cancel`, from any thread, ends a wait with `Cancelled`.
    `result` describes the last such change, also one that failed.
    """

    def __init__(self, pid: int, *, backend: str | None = None) -> None:
        self._client = Client(pid, backend)
        self.pid = self._client.pid
        self.result: Result | None = None

    def __repr__(self) -> str:
        return f"Process({self.pid})"

    def state(self) -> State:
        """Return the process's state within a second, even while it is in the middle of a step."""
        from ckptscope.checkpoint.shim import glance

        return glance.state(self._client)

    def lock(self, timeout_ms: int | None = None, *, cancel: Event | None = None) -> Result:
        """Block the process's new CUDA calls, and wait for its running work.

        If `timeout_ms` passes first, the process keeps running. Otherwise it stays locked until
        somebody unlocks it.
        """
        with self._one_step("lock", timeout_ms=timeout_ms, cancel=cancel) as run:
            run.journal.wants_guardian = False  # our death would leave it nothing to do
            run.lock(run.members)
        return run.result

    def checkpoint(self, *, force: bool = False) -> Result:
        """Move a locked or parked process's GPU state into its host memory.

        Unless `force` is given, `NoRoom` is raised if it would not fit there.
        """
        with self._one_step("checkpoint") as run:
            run.checkpoint(run.members, force)
        return run.result

    def restore(
        self,
        device_map: DeviceMap | None = None,
        *,
        force: bool = False,
        wait: float = 0,
        cancel: Event | None = None,
    ) -> Result:
        """Move a checkpointed or parked process back onto the GPU, and leave it locked.

        Unless `force` is given, `NoRoom` is raised if it does not fit within `wait` seconds.
        `device_map` names other GPUs for it, as `"OLD=NEW,…"` or as a dict of UUIDs.
        """
        from ckptscope.checkpoint.driver import devicemap, results
        from ckptscope.checkpoint.driver.protocol import Action

        pairs = devicemap.parse(device_map)
        with self._one_step("restore", wait_s=wait, cancel=cancel) as run:
            if pairs and (state := run.members[0].state) not in (State.CHECKPOINTED, State.PARKED):
                raise self._client.failure(Action.RESTORE, results.WRONG_STATE, state)
            run.restore(run.members, pairs, force, wait)
        return run.result

    def unlock(self) -> Result:
        """Let a locked process use CUDA again. A parked one gets its memory back first."""
        with self._one_step("unlock") as run:
            if not run.among(State.LOCKED, State.PARKED):
                run.unlock(run.members)  # the driver says why not
            run.journal.wants_guardian = bool(run.among(State.PARKED))
            run.commit_to(Resume({}))
            run.restore(run.among(State.PARKED))
            run.let_run(run.among(State.LOCKED))
        return run.result

    def toggle(self, *, force: bool = False, wait: float = 0, cancel: Event | None = None) -> State:
        """Suspend a running process, or resume a suspended one, and return its new state.

        The driver's own toggle is not used: it could turn into an unchecked restore.
        """
        with self._transition("toggle", wait_s=wait, cancel=cancel) as run:
            if run.among(State.CHECKPOINTED, State.PARKED):
                operations.carry_out(run, Resume({}, bool(force), wait))
            else:
                run.lock(run.members)  # if it is not running, the driver says why not
                operations.carry_out(run, Suspend(bool(force)))
        return run.members[0].state

    def boost(
        self,
        *,
        keep: bool = False,
        threads: int | None = None,
        skip_zeros: bool = False,
        spill: str | PathLike[str] | None = None,
        max_ram: int | str | None = None,
        store: str | PathLike[str] | None = None,
    ) -> Status:
        """Give the running process the accelerator, or replace its options, and return its status.

        A process that lacks the shim gets it through Frida, which needs the `attach` extra and the
        right to ptrace it. The options are those of `launch`.
        """
        from ckptscope.checkpoint.shim import boosting
        from ckptscope.checkpoint.shim.options import Options

        self._client.check_same_process()
        options = Options(
            keep=keep,
            threads=threads,
            skip_zeros=skip_zeros,
            spill=spill,
            max_ram=max_ram,
            store=store,
        )
        return boosting.boost(self.pid, options)

    def prepare(self, size: int | str | None = None, *, release: bool = False) -> Prepared:
        """Do ahead, while the process runs, what would slow its next checkpoint down.

        `size` is the bytes to prepare for; by default it is the process's GPU memory now. With
        `release`, the host memory that was prepared or kept is given back instead.
        """
        from ckptscope.checkpoint.shim import prepare

        self._client.check_same_process()
        if release:
            return prepare.release_memory(self.pid)
        return prepare.prepare_checkpoint(self.pid, size)

    def status(self) -> Status:
        """Return what the accelerator did in the last checkpoint and restore, or why not."""
        from ckptscope.checkpoint.shim import overview

        self._client.check_same_process()
        return overview.read(self.pid)

    @contextmanager
    def _transition(self, verb: str, **how: Any) -> Iterator[Transition]:
        run = Transition([self._client], verb, is_job=False, **how)
        try:
            with run:
                yield run
        finally:
            self.result = run.result

    @contextmanager
    def _one_step(self, verb: str, **how: Any) -> Iterator[Transition]:
        """A step that was asked for by itself stays taken if we die."""
        with self._transition(verb, **how) as run:
            run.commit_to(OneStep(verb))
            yield run
