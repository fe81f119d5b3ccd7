"""Drive lock, checkpoint, restore and unlock, and always end with running processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.results import not_running
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import NoRoom
from ckptscope.checkpoint.process import Process
from ckptscope.checkpoint.transition.observer import Observer
from ckptscope.checkpoint.transition.runner import Transition

Narrator = Callable[[str], None]

MEMORY_PATIENCE_S = 60.0


class Narration(Observer):
    """Tells a person why a cycle does not stop at once."""

    def __init__(self, narrate: Narrator) -> None:
        super().__init__()
        self.narrate = narrate

    def interrupted(self) -> None:
        self.narrate("Interrupted. Bringing the target back to running first.")


@contextmanager
def round_trip(
    clients: Sequence[Client], verb: str, doing: str, observer: Observer
) -> Iterator[Transition]:
    """A transition of running processes, whose undo waits for room if it must.

    `doing` completes the refusal of a process that is not running, as in "Cannot replay on".
    """
    with Transition(clients, verb, observer=observer, is_job=False) as run:
        for member in run.members:
            if member.state != State.RUNNING:
                raise not_running(member.pid, doing, member.state)
        run.journal.write(run.journal.facts._replace(undo_wait_s=MEMORY_PATIENCE_S))
        yield run


def restore_patiently(
    run: Transition, narrate: Narrator, pairs: Mapping[bytes, bytes] | None = None
) -> None:
    """Somebody may take the GPU's memory while we are off it. They may also give it back."""
    try:
        return run.restore(run.members, pairs)
    except NoRoom:
        narrate(f"Waiting up to {MEMORY_PATIENCE_S:.0f} s for GPU memory to restore into.")
    try:
        run.restore(run.among(State.PARKED, State.CHECKPOINTED), pairs, wait_s=MEMORY_PATIENCE_S)
    except NoRoom as refusal:
        run.journal.write(run.journal.facts._replace(undo_wait_s=0))
        if pairs:  # the undo tries the GPUs that it had
            raise
        raise NoRoom(
            f"{refusal}\nThe data is safe, and a resume brings it back.",
            command="resume",
            pids=[member.pid for member in run.members],
        ) from None


def cycle(run: Transition, lock_timeout_ms: int, narrate: Narrator) -> None:
    """Take the four steps on the processes of a `round_trip`."""
    run.lock(run.members, lock_timeout_ms)
    run.check_cancelled()
    run.checkpoint(run.members)
    restore_patiently(run, narrate)
    run.unlock(run.members)


def _cycle(clients: Sequence[Client], lock_timeout_ms: int, narrate: Narrator) -> None:
    with round_trip(clients, "cycle", "cycle", Narration(narrate)) as run:
        cycle(run, lock_timeout_ms, narrate)


def one_cycle(process: Process, lock_timeout_ms: int, narrate: Narrator) -> None:
    _cycle([process._client], lock_timeout_ms, narrate)


def cycle_together(pids: Sequence[int], lock_timeout_ms: int, narrate: Narrator) -> None:
    _cycle([Client(pid) for pid in pids], lock_timeout_ms, narrate)
