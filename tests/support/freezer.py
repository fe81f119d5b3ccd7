"""Hold a child's threads under ptrace, as CRIU does."""

import ctypes
import os
import struct
from contextlib import contextmanager

from ckptscope.checkpoint.host import procfs

_CONT, _DETACH, _SEIZE, _INTERRUPT = 7, 17, 0x4206, 0x4207
_SYSCALL, _SYSCALL_INFO = 24, 0x420E
_MARK_CALLS = 1  # PTRACE_O_TRACESYSGOOD
_ANY_THREAD = 0x40000000  # __WALL
_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request, tid, address=None, data=None):
    assert _libc.ptrace(request, tid, address, data) >= 0, os.strerror(ctypes.get_errno())


def _stop(tid):
    _ptrace(_INTERRUPT, tid)
    os.waitpid(tid, _ANY_THREAD)


def threads(pid):
    return procfs.numbered(f"/proc/{pid}/task")


@contextmanager
def frozen(pid):
    held = threads(pid)
    for tid in held:
        _ptrace(_SEIZE, tid)
        _stop(tid)
    try:
        yield held
    finally:
        for tid in held:
            _ptrace(_DETACH, tid)


@contextmanager
def running(tid):
    """Let one frozen thread run."""
    _ptrace(_CONT, tid)
    try:
        yield
    finally:
        _stop(tid)


def calls(tid, begin):
    """Stop a thread after each system call, and yield its number, first argument and result.

    `begin` is called once the thread is held, and returns a future whose end ends this too.
    """
    info, entered = ctypes.create_string_buffer(88), None
    _ptrace(_SEIZE, tid, None, ctypes.c_void_p(_MARK_CALLS))
    _stop(tid)
    try:
        work = begin()
        while True:
            _ptrace(_SYSCALL, tid)
            while not os.waitpid(tid, _ANY_THREAD | os.WNOHANG)[0]:
                if work.done():
                    return _stop(tid)
                os.sched_yield()
            _ptrace(_SYSCALL_INFO, tid, ctypes.c_void_p(len(info)), info)
            side, first, second = struct.unpack_from("B23xqQ", info)
            if side == 2 and entered:
                yield *entered, first
            entered = (first, second) if side == 1 else None
    finally:
        _ptrace(_DETACH, tid)
