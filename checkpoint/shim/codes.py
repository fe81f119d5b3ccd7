"""The kinds of answer that a shim gives, and the error that goes with each."""

from enum import IntEnum

from ckptscope.checkpoint.errors import Damaged, NoRoom, Refused, WrongState
from ckptscope.errors import Error


class Code(IntEnum):
    """`shims/control/order.h` says what each means."""

    OK = 0
    UNKNOWN = 1
    INVALID = 2
    WRONG_STATE = 3
    UNABLE = 4
    NO_ROOM = 5
    DAMAGED = 6
    FAILED = 7

    @classmethod
    def _missing_(cls, value: object) -> "Code":
        return cls.FAILED  # a later shim's

    @property
    def error(self) -> type[Error]:
        """The class to raise for a failure of this kind."""
        return _ERRORS.get(self, Error)


_ERRORS: dict[Code, type[Error]] = {
    Code.UNKNOWN: Refused,
    Code.INVALID: Refused,
    Code.WRONG_STATE: WrongState,
    Code.UNABLE: Refused,
    Code.NO_ROOM: NoRoom,
    Code.DAMAGED: Damaged,
}
