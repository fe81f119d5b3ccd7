"""Run a program as if we were not between it and its caller."""

import os
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
}
_FROM_KERNEL = 0x80  # si_code when the terminal signals its whole foreground group
PYTHON_IGNORES = (signal.SIGPIPE, signal.SIGXFSZ)  # and exec would pass that on


def hold_signals() -> set[int]:
    """Returns the mask from before. Call it before any import starts a thread, as numpy's does:
    such a thread would take the signals that are meant for the program."""
    return set(signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD}))


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    mask: set[int],
    meanwhile: Callable[[], None] = lambda: None,
) -> int:
    """The program's exit status, or minus the signal that killed it."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, there is no status to get
    pid = os.posix_spawnp(
        command[0], list(command), environment, setsigmask=mask, setsigdef=PYTHON_IGNORES
    )
    while True:
        info = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, 0.05)
        done, status = os.waitpid(pid, os.WNOHANG)
        if done:
            return os.waitstatus_to_exitcode(status)
        if info and info.si_signo in _PASSED_ON and info.si_code != _FROM_KERNEL:
            os.kill(pid, info.si_signo)
        meanwhile()


def told_to_stop() -> bool:
    """Whether a signal is being held that `run` would have passed on."""
    return bool(signal.sigpending() & _PASSED_ON)


def describe_end(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def die_by(number: int) -> NoReturn:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.raise_signal(number)
    raise SystemExit(128 + number)
