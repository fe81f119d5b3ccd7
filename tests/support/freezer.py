"""Hold a child's threads under ptrace, as CRIU does."""

import ctypes
import os
from contextlib import contextmanager

from ckptscope.checkpoint.host import procfs

_CONT, _DETACH, _SEIZE, _INTERRUPT = 7, 17, 0x4206, 0x4207
_ANY_THREAD = 0x40000000  # __WALL
_libc = ctypes.CDLL(None, use_errno=True)


def _ptrace(request, tid):
    assert _libc.ptrace(request, tid, None, None) == 0, os.strerror(ctypes.get_errno())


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
