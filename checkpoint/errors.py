"""What can go wrong while driving a process. An error's class decides its code."""

from ckptscope.errors import Error, NoPermission, NotFound


class Unreachable(Error):
    """The process does not exist, does not use CUDA, is not ours, or died or stopped answering."""

    code = "unreachable"


class NoProcess(NotFound, Unreachable):
    """The process never existed, or has exited."""


class NotOurs(NoPermission, Unreachable):
    """We may not open the process's pipes."""


class NotCuda(Unreachable):
    """The process has no service thread: it does not use CUDA, or has not initialised it yet."""

    code = "not_cuda"


class NoApi(Unreachable):
    """Our libcuda lacks `cuCheckpointProcess*`, or we have none."""


class Busy(Unreachable):
    """Another client had the process for as long as we could wait. Nothing was changed."""

    code = "busy"


class Overdue(Busy):
    """We stopped waiting for an answer. A command that was `sent` may still be carried out."""

    def __init__(self, pid: int, sent: bool) -> None:
        super().__init__(
            f"Process {pid} had not answered when we stopped waiting. Its service thread may be "
            "waiting for a kernel, or busy for another client. Try again, or wait longer.",
            options=["timeout"],
        )
        self.sent = sent


class TimedOut(Error):
    """The process's kernels did not finish in time for a lock."""

    code = "timeout"


class LockPending(TimedOut, Unreachable):
    """We stopped waiting for a lock that the driver is still trying to take."""


class Refused(Error):
    """A check failed before the driver was asked. Nothing was changed."""

    code = "refused"


class NoRoom(Refused):
    """It would not fit on the GPU, in the host's memory or on a disk. The process is unharmed."""

    code = "no_room"


class WrongState(Refused):
    """The process is not in a state that allows this."""

    code = "wrong_state"


class Shared(Refused):
    """GPU memory that the process shares with another stands in the way."""

    code = "shared"


class Damaged(Refused):
    """A file of a store is missing, cut short or changed."""

    code = "damaged"


class Exists(Refused):
    """Something has that name already."""

    code = "exists"


class Missing(NotFound, Refused):
    """Something that is needed, other than a process, is not there."""


class NotAllowed(NoPermission, Refused):
    """We lack a privilege that is needed."""


class InUse(Busy, Refused):
    """Somebody else has what is needed, for now."""


class Cancelled(Error):
    """The operation was told to stop, and has undone what it began."""

    code = "cancelled"


class DriverError(Error):
    """The driver failed: `result` is its `CUresult`, and `state` is where that left the process."""

    code = "driver"

    def __init__(self, message: str, result: int, state: str) -> None:
        super().__init__(message)
        self.result = result
        self.state = state


class Ruined(DriverError):
    """The driver has given up on the process. Its GPU state is lost, so it must be restarted."""

    code = "ruined"


class AlreadyRuined(Ruined, Refused):
    """A check found the process ruined."""


class DriverNoRoom(NoRoom, DriverError):
    """The driver, or the shim in its place, ran out of room and left the process unharmed."""


class DriverDamaged(Damaged, DriverError):
    """The shim failed a step in the driver's place, because its store is damaged."""


class DriverWrongState(WrongState, DriverError):
    """The driver says that the step does not follow from the process's state."""


class DriverShared(Shared, DriverError):
    """The shim turned a checkpoint back, because shared memory could not have been brought back."""


class OwnerAway(Shared, DriverError):
    """An unlock must wait for the process whose memory this one has imported. It stays locked."""


class DriverTimedOut(TimedOut, DriverError):
    """The driver gave up a lock."""
