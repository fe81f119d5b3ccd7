"""Follow a transition as it goes."""

from collections.abc import Callable

ProgressCallback = Callable[[str, int, int], None]


class Observer:
    """Hears of a transition's steps, on the thread that runs it. Override what you need."""

    def __init__(self, on_progress: ProgressCallback | None = None) -> None:
        self._on_progress = on_progress

    def progress(self, step: str, done: int, total: int) -> None:
        """`done` of `total` processes have finished the step. An exception here is ignored."""
        if self._on_progress:
            self._on_progress(step, done, total)

    def step_ended(self, step: str, seconds: float) -> None:
        """Every process has taken the step. An exception here undoes the transition."""

    def interrupted(self) -> None:
        """A signal has arrived, and is put off until the processes can be left."""
