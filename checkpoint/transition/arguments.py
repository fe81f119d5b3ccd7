"""Check what a caller passes before any step: found later, a mistake could strand a process."""

import math
from contextlib import suppress

from ckptscope.errors import UsageError
from ckptscope.text import parse_size


def timeout(timeout_ms: float | None) -> int:
    """Return the whole milliseconds that the driver takes, with 0 for no timeout."""
    with suppress(TypeError):
        if 0 <= (timeout_ms or 0) <= 0xFFFFFFFF:
            return math.ceil(timeout_ms or 0)
    raise UsageError(f"The timeout must be from 0 to 4294967295 ms, and not {timeout_ms!r}.")


def wait(seconds: float) -> float:
    """Return the seconds to wait for room. A time that has passed already is none."""
    with suppress(TypeError):
        if not math.isnan(seconds):
            return max(0.0, seconds)
    raise UsageError(f"The wait must be a number of seconds, and not {seconds!r}.")


def check_event(cancel: object) -> None:
    if cancel is not None and not hasattr(cancel, "is_set"):
        raise UsageError(f"{cancel!r} cannot cancel an operation. Give a `threading.Event`.")


def to_free(amount: int | str | None, keep_context: bool) -> int | None:
    """Return the bytes that a park is to free, or None for all."""
    if amount is None:
        return None
    if not keep_context:
        raise UsageError(
            "Only a job that keeps its context can free a part of its memory.",
            options=["keep_context"],
        )
    return min(parse_size(str(amount)), 1 << 62)
