"""Read and write another process's host memory."""

import ctypes
import os

from ckptscope.checkpoint.errors import Unreachable

_IoVec = ctypes.c_size_t * 2  # a base and a length


class ProcessMemory:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._readv = ctypes.CDLL(None).process_vm_readv
        self._readv.restype = ctypes.c_ssize_t
        try:
            self._fd = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        except PermissionError:
            raise Unreachable(
                f"No permission to open the memory of process {pid}. That takes the right to "
                "debug it: run as root, with CAP_SYS_PTRACE, or as its user where "
                "/proc/sys/kernel/yama/ptrace_scope is 0."
            ) from None
        except OSError:
            raise Unreachable(f"Process {pid} has exited.") from None

    def close(self) -> None:
        os.close(self._fd)

    def read_into(self, into: memoryview, address: int) -> bool:
        """False if some of it is not mapped. Several threads may read at once."""
        if not (length := len(into)):
            return True
        ours = _IoVec(ctypes.addressof(ctypes.c_char.from_buffer(into)), length)
        one, none = ctypes.c_ulong(1), ctypes.c_ulong(0)
        # This copies once, and the file twice. But a seccomp filter may forbid it.
        if self._readv(self._pid, ours, one, _IoVec(address, length), one, none) == length:
            return True
        try:
            return os.preadv(self._fd, [into], address) == length
        except OSError:
            return False

    def read(self, address: int, length: int) -> bytearray:
        """Nothing, if some of it is not mapped."""
        data = bytearray(length)
        return data if self.read_into(memoryview(data), address) else bytearray()

    def write(self, address: int, data: bytes) -> bool:
        try:
            return os.pwrite(self._fd, data, address) == len(data)
        except OSError:
            return False
