"""The service pipe's messages. `shims/base/layout.h` repeats what C needs; a test compares them."""

import struct
from collections.abc import Sequence
from enum import IntEnum

CONNECT = struct.pack("<I", 5)  # written to the well-known pipe; answered with a private pair
COMMAND_SIZE = 2064
REPLY = struct.Struct("<II")
MAX_PAIRS = 64


class Op(IntEnum):
    GET_STATE = 1
    ACTION = 2
    TOGGLE = 3
    HANDSHAKE = 6


class Action(IntEnum):
    LOCK = 0
    CHECKPOINT = 1
    RESTORE = 2
    UNLOCK = 3


STATES = ("running", "locked", "checkpointed", "failed", "checkpointing", "restoring")


def state_name(state: int) -> str:
    return STATES[state] if 0 <= state < len(STATES) else f"unknown({state})"


def command(
    op: Op, action: int = 0, timeout_ms: int = 0, pairs: Sequence[tuple[bytes, bytes]] = ()
) -> bytes:
    head = struct.pack("<4I", op, action, timeout_ms, len(pairs))
    return (head + b"".join(old + new for old, new in pairs)).ljust(COMMAND_SIZE, b"\0")


def service_descriptors(thread_name: str) -> tuple[int, int] | None:
    """The target's descriptors to write to and to read from, if this is the service thread."""
    digits = thread_name[4:]
    if not thread_name.startswith("cuda") or len(digits) != 11 or digits.strip("0123456789abcdef"):
        return None
    value = int(digits, 16)
    return value >> 22, value & 0x3FFFFF
