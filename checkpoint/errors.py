"""What can go wrong while driving a process."""

from ckptscope.errors import Error


class Unreachable(Error):
    """The process does not exist, does not use CUDA, is not ours, or died or stopped answering."""

    code = "unreachable"


class Refused(Error):
    """A check failed before the driver was asked. Nothing was changed."""

    code = "refused"


class WrongState(Refused):
    """The process is not in a state that allows this. Nothing was changed."""

    code = "wrong_state"


class Damaged(Refused):
    """A file of a store is missing, cut short or changed."""

    code = "damaged"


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


class NoProcess(Unreachable):
    """The process never existed, or has exited."""

    code = "not_found"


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


class NoRoom(Refused):
    """A restore would not fit on the GPU, or a checkpoint in the host's memory."""

    code = "no_room"
