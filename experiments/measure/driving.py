"""Drive lock, checkpoint, restore and unlock, and always end with a running process."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from ckptscope.checkpoint.accelerator.attach import shim_status
from ckptscope.checkpoint.accelerator.prepare import await_background, release
from ckptscope.checkpoint.errors import NoRoom, Refused, Unreachable
from ckptscope.checkpoint.job import Job
from ckptscope.checkpoint.process import Process, undo_our_lock
from ckptscope.errors import Error
from ckptscope.experiments.measure.workload import Workload
from ckptscope.interrupts import Deferred
from ckptscope.tracer.capture.meta import CycleNote
from ckptscope.tracer.recording import Recording

Progress = Callable[[str], None]

MEMORY_PATIENCE_S = 60.0


@dataclass(frozen=True)
class Plan:
    """`modes` is one round of "stock", "fast" and "kept", which reuses the last buffer."""

    modes: Sequence[str] = ("stock",)
    repeat: int = 1
    lock_timeout_ms: int = 60_000


def _patiently(restore: Callable[..., None], pids: Sequence[int], progress: Progress) -> None:
    """Somebody may take the GPU's memory while we are off it. They may also give it back."""
    try:
        return restore()
    except NoRoom:
        progress(f"Waiting up to {MEMORY_PATIENCE_S:.0f} s for GPU memory to restore into.")
    try:
        restore(wait=MEMORY_PATIENCE_S)
    except NoRoom as refusal:
        again = " ".join(f"--pid {pid}" for pid in pids)
        raise Refused(
            f"{refusal}\nThe data is safe. `ckptscope resume {again}` brings it back."
        ) from None


@contextmanager
def _uninterrupted(progress: Progress) -> Iterator[Deferred]:
    message = "Interrupted. Bringing the target back to running first."
    with Deferred(lambda: progress(message)) as interrupt:
        try:
            yield interrupt
        except Error as error:
            if interrupt.pending:
                raise KeyboardInterrupt(str(error)) from None
            raise


def one_cycle(process: Process, lock_timeout_ms: int, progress: Progress) -> None:
    with _uninterrupted(progress) as interrupt:
        process.lock(lock_timeout_ms)
        try:
            if not interrupt.pending:
                process.checkpoint()
                _patiently(process.restore, [process.pid], progress)
        except BaseException:
            with suppress(Error):  # if it is not locked, the first error says why
                undo_our_lock(process)
            raise
        undo_our_lock(process)


def _cycle_together(pids: Sequence[int], lock_timeout_ms: int, progress: Progress) -> None:
    if len(pids) == 1:
        return one_cycle(Process(pids[0]), lock_timeout_ms, progress)
    job = Job(pids)
    with _uninterrupted(progress):
        job.suspend(lock_timeout_ms)
        _patiently(job.resume, pids, progress)


def _configure(pid: int, fast: bool, keep: bool) -> None:
    shim_status(pid, {"CKPTSCOPE_FAST": str(int(fast)), "CKPTSCOPE_KEEP": str(int(keep))})


def _note(pids: Sequence[int], mode: str, start_ns: int, verified: bool | None) -> CycleNote:
    end_ns = time.monotonic_ns()
    statuses = [await_background(pid) for pid in pids]  # or the next cycle would be charged for it
    if mode == "stock":
        statuses = []
    reasons = (outcome.why_not for status in statuses for outcome in status.outcomes.values())
    return {
        "start_ns": start_ns,
        "end_ns": end_ns,
        "verified": verified,
        "background_ns": max((status.sweep_ns for status in statuses), default=0),
        "fallback": next(filter(None, reasons), ""),
    }


def run_plan(
    pids: Sequence[int],
    plan: Plan,
    recorded: Recording,
    progress: Progress,
    workload: Workload | None = None,
) -> None:
    """The shims' settings are as before afterwards."""
    before = {pid: await_background(pid) for pid in pids}
    modes = list(plan.modes) * plan.repeat
    notes = recorded.meta.setdefault("cycles", [])
    recorded.worth_keeping = True
    try:
        for index, mode in enumerate(modes):
            progress(f"Cycle {index + 1} of {len(modes)}: {mode}")
            leaves_buffer = modes[index + 1 : index + 2] == ["kept"]
            for pid in pids:
                if mode == "fast" and "kept" in modes:
                    release(pid)  # "fast" then means with nothing prepared
                _configure(pid, fast=mode != "stock", keep=leaves_buffer or before[pid].keep)
            if workload:
                workload.refill()
            start_ns = time.monotonic_ns()
            _cycle_together(pids, plan.lock_timeout_ms, progress)
            wrong = workload.wrong_words() if workload else None
            notes.append(_note(pids, mode, start_ns, None if wrong is None else not wrong))
            if wrong:
                raise Error(
                    f"Verification failed: {wrong} words were wrong after a {mode} cycle. "
                    "Do not use this mode on this machine, and please report it."
                )
    finally:
        for pid, status in before.items():
            with suppress(Unreachable, Refused):  # a dying process no longer shows its driver
                _configure(pid, status.fast, status.keep)
                if not status.keep and "kept" in modes:
                    release(pid)
