"""Have a function called by another process if this one dies, however it dies.

A guardian is a shell in a session of its own, which waits on a pipe called the lifeline. That costs
about a millisecond. If the lifeline closes without a word, the shell becomes Python, reads the
function's name and arguments from a file in memory, and calls it.

A program that cannot spare that millisecond keeps some guardians ready. What such a spare could not
inherit is sent to a socket, its mailbox, where descriptors stay open without being read.
"""

from __future__ import annotations

import fcntl
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

from ckptscope.checkpoint.coordination import hold
from ckptscope.checkpoint.host.log import WARNING, log

_SHELL = "/bin/sh"
_WAIT = 'trap "" HUP INT QUIT TERM; read -r word || exec "$@"'
_DISMISSAL = b"\n"
_MOST_MAILED = 253  # descriptors, in one message

_enclosing: ContextVar[tuple[Guardian, ...]] = ContextVar("guardians", default=())
_open: set[_Shell] = set()
_spares: list[_Shell] = []


class _Shell:
    """A guardian's process, and our ends of its descriptors. Each is -1 while there is none."""

    def __init__(self) -> None:
        self.lifeline = self._journal = self._mailbox = self._pid = -1

    def start(self, inherited: list[int]) -> None:
        self._journal = _new_journal()
        self.write((inherited, self._mailbox >= 0))
        theirs, self.lifeline = os.pipe()
        _open.add(self)
        try:
            self._pid = _spawn(theirs, self._journal, inherited)
        finally:
            os.close(theirs)

    def start_as_spare(self) -> None:
        import socket

        ours, theirs = socket.socketpair()
        with theirs:
            self._mailbox = ours.detach()
            self.start([theirs.fileno()])

    def mail(self, shared: list[int]) -> None:
        import socket

        fd, self._mailbox = self._mailbox, -1
        with socket.socket(fileno=fd) as mailbox:
            socket.send_fds(mailbox, [b"."], shared)

    def write(self, line: object) -> None:
        if self._journal >= 0:
            os.write(self._journal, f"{line!a}\n".encode())

    def dismiss(self) -> None:
        if self.lifeline >= 0:
            with suppress(BrokenPipeError):
                os.write(self.lifeline, _DISMISSAL)
            self.close()
            self.reap()

    def close(self) -> None:
        _open.discard(self)
        fds = (self.lifeline, self._journal, self._mailbox)
        self.lifeline = self._journal = self._mailbox = -1
        for fd in fds:
            if fd >= 0:
                os.close(fd)

    def reap(self) -> None:
        with suppress(ChildProcessError):  # the program may reap every child itself
            os.waitpid(self._pid, 0)


class Guardian:
    """If we die inside the block, a detached process calls `function(*arguments)`.

    The function must be at the top level of a module, and can be named as `"module:function"`.
    The arguments must be literals. It runs with the holds that were in force when the block began.
    The guardians of nested blocks run one after the other, the innermost first.
    """

    def __init__(self, function: Callable[..., object] | str, *arguments: object) -> None:
        name = (
            function if isinstance(function, str) else f"{function.__module__}:{function.__name__}"
        )
        self._call = (*name.split(":"), *arguments)
        self._shell = _Shell()

    def __enter__(self) -> Guardian:
        self._outer = _enclosing.get()
        try:
            self._start()
        except OSError as error:  # at a limit of processes, say; the work may still succeed
            self._shell.close()
            log(WARNING, "Nothing will clean up if this process is killed: %s", error)
        _enclosing.set((*self._outer, self))
        return self

    def __exit__(self, *_: object) -> None:
        _enclosing.set(self._outer)
        self._shell.dismiss()

    @property
    def lifeline(self) -> int:
        return self._shell.lifeline

    def add(self, argument: object) -> None:
        """Append an argument to the call. Any thread may do so."""
        self._shell.write(argument)

    def hand_over(self) -> bool:
        """Have the function called now, without waiting for it. Return whether it will be."""
        if self.lifeline < 0:
            return False
        self._shell.close()
        with suppress(RuntimeError):  # at the limit of threads
            threading.Thread(target=self._shell.reap, daemon=True).start()
        return True

    def _start(self) -> None:
        holds = hold.in_force()
        outer = [guardian.lifeline for guardian in self._outer if guardian.lifeline >= 0]
        shared = [*(each.fd for each in holds), *outer]
        if spare := _take_spare(shared):
            self._shell = spare
        else:
            self._shell.start(shared)
        self._shell.write(([(each.pid, each.token) for each in holds], self._call))


def keep_ready(count: int) -> None:
    """Start or dismiss spares until there are that many. Call it on one thread at a time."""
    with suppress(IndexError):  # other threads may take them meanwhile
        while len(_spares) > count:
            _spares.pop().dismiss()
    for _ in range(count - len(_spares)):
        spare = _Shell()
        try:
            spare.start_as_spare()
        except OSError:  # it is then started when it is needed
            return spare.close()
        _spares.append(spare)


def _take_spare(shared: list[int]) -> _Shell | None:
    if len(shared) > _MOST_MAILED:
        return None
    try:
        spare = _spares.pop()
    except IndexError:
        return None
    try:
        spare.mail(shared)
    except OSError:  # somebody has killed it
        spare.dismiss()
        return None
    return spare


def _new_journal() -> int:
    try:
        fd = os.memfd_create("ckptscope-journal")
    except AttributeError:  # a Python that was built for an old glibc
        import tempfile

        fd, path = tempfile.mkstemp(prefix="ckptscope-")
        os.unlink(path)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd


def _spawn(lifeline: int, journal: int, inherited: list[int]) -> int:
    """Start the guardian. Its stdin is the lifeline, and its stdout is the journal."""
    command = [sys.executable, "-P", "-m", __name__]
    if os.access(_SHELL, os.X_OK):  # otherwise Python itself does the waiting
        command = [_SHELL, "-c", _WAIT, "ckptscope-guardian", *command]
    # A descriptor survives exec once it has been copied onto itself, by way of a spare number.
    spare = next(
        fd for fd in range(3, 6 + len(inherited)) if fd not in (lifeline, journal, *inherited)
    )
    moves = [(journal, spare), (lifeline, 0), (spare, 1)]
    moves += [move for fd in inherited for move in ((fd, spare), (spare, fd))]
    spawn = partial(
        os.posix_spawn,
        command[0],
        command,
        os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        file_actions=[
            *((os.POSIX_SPAWN_DUP2, *move) for move in moves),
            (os.POSIX_SPAWN_CLOSE, spare),
            (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),  # CRIU reads ours to its end
        ],
        setsigmask=(),
    )
    try:
        return spawn(setsid=True)
    except NotImplementedError:  # a Python that was built for an old glibc
        return spawn(setpgroup=0)


def _close_in_forked_child() -> None:
    _spares.clear()
    for shell in [*_open]:
        shell.close()


os.register_at_fork(after_in_child=_close_in_forked_child)


def _take_over() -> None:
    if os.read(0, 1):
        return
    from ast import literal_eval
    from importlib import import_module

    from ckptscope.checkpoint.host import procfs

    lines = os.pread(1, os.fstat(1).st_size, 0).decode().split("\n")[:-1]
    if len(lines) < 2:  # it was given no duty
        return
    (shared, is_mailbox), (holds, call), *added = map(literal_eval, lines)
    if is_mailbox:
        import socket

        with socket.socket(fileno=shared[0]) as mailbox:
            shared = socket.recv_fds(mailbox, 1, _MOST_MAILED)[1]
    os.dup2(2, 1)
    for fd in {*procfs.numbered("/proc/self/fd")} - {0, 1, 2, *shared}:
        with suppress(OSError):  # the client's own, which may be somebody's pipe
            os.close(fd)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    hold.adopt(hold.Hold(pid, fd, token) for (pid, token), fd in zip(holds, shared, strict=False))
    module, name, *arguments = call
    getattr(import_module(module), name)(*arguments, *added)


if __name__ == "__main__":
    _take_over()
