"""Take a `flock` without ever blocking in the kernel, where no deadline could end the wait."""

import fcntl
import time
from collections.abc import Callable

_FIRST_PAUSE_S = 0.001
_LONGEST_PAUSE_S = 0.02


def try_lock(fd: int, shared: bool = False) -> bool:
    """Return whether we have the lock now."""
    try:
        fcntl.flock(fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def wait_for_lock(fd: int, give_up: Callable[[], object], shared: bool = False) -> bool:
    """Return whether we got the lock before `give_up`, which is asked after each try, said so."""
    pause_s = _FIRST_PAUSE_S
    while not try_lock(fd, shared):
        if give_up():
            return False
        time.sleep(pause_s)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
    return True


def unlock(fd: int) -> None:
    """Closing the descriptor would not do, since a forked child may share it."""
    fcntl.flock(fd, fcntl.LOCK_UN)
