"""Where a process stands."""

from __future__ import annotations

from enum import StrEnum


class State(StrEnum):
    """The state of a process. Each is equal to its name in lower case, such as `"running"`.

    A state that the driver reports and we do not know is `State("unknown(9)")`, with its number.
    """

    RUNNING = "running"
    LOCKED = "locked"  # its CUDA calls block
    PARKED = "parked"  # locked, with the program's GPU memory away and its context still there
    CHECKPOINTED = "checkpointed"  # it holds nothing on the GPU
    FAILED = "failed"  # the driver has given up on it
    EXITED = "exited"
    LOCKING = "locking"
    CHECKPOINTING = "checkpointing"
    RESTORING = "restoring"
    BUSY = "busy"  # it does not answer now, and whoever drives it does not say why
    UNKNOWN = "unknown"  # it could not be asked
    MIXED = "mixed"  # of a job whose members differ

    __repr__ = str.__repr__

    @classmethod
    def _missing_(cls, value: object) -> State | None:
        if not isinstance(value, str) or not value.startswith("unknown("):
            return None
        state = str.__new__(cls, value)
        state._name_, state._value_ = "UNKNOWN", value
        return state

    def __reduce_ex__(self, protocol: object) -> tuple[type[State], tuple[str]]:
        return State, (self.value,)

    @property
    def is_passing(self) -> bool:
        """Whether the process is in the middle of a step, so that its state is about to change."""
        return self in (State.LOCKING, State.CHECKPOINTING, State.RESTORING, State.BUSY)


ON_GPU = (State.RUNNING, State.LOCKED, State.PARKED)  # its context is there
