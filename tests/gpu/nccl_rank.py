"""One of two NCCL ranks on one card. It prints its pid, then evaluates each line that it reads."""

import ctypes
import os
import struct
import sys
import threading
from ctypes import byref, c_void_p
from ctypes import c_uint64 as u64

INT32, SUM, WORDS = 2, 0, 1 << 18
cuda, nccl = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(sys.argv[1])
context, stream, communicator, buffer = c_void_p(), c_void_p(), c_void_p(), u64()


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def call(name, *arguments):
    result = getattr(nccl if name.startswith("nccl") else cuda, name)(*arguments)
    assert result == 0, (name, result)


def unique_id():
    call("ncclGetUniqueId", byref(made := UniqueId()))
    return bytes(made)


def join(name, rank):
    call("ncclCommInitRank", byref(communicator), 2, UniqueId.from_buffer_copy(name), rank)


def values(words):
    """The different values in the buffer, once the stream has finished."""
    call("cuStreamSynchronize", stream)
    data = ctypes.create_string_buffer(4 * words)
    call("cuMemcpyDtoH_v2", data, buffer, u64(4 * words))
    all_same = data[4:] == data[:-4]
    return {*struct.unpack_from("i" if all_same else f"{words}i", data)}


def all_reduce(value):
    call("cuMemsetD32Async", buffer, value, u64(WORDS), stream)
    call("ncclAllReduce", buffer, buffer, u64(WORDS), INT32, SUM, communicator, stream)
    return values(WORDS)


def broadcast(root, value):
    """4 KiB, which the root can send before the other has begun to receive."""
    call("cuMemsetD32Async", buffer, value, u64(1024), stream)
    call("ncclBroadcast", buffer, buffer, u64(1024), INT32, root, communicator, stream)
    return values(1024)


class Loop(threading.Thread):
    """Sums without a pause. Either rank stops both, by adding STOP to its value."""

    STOP = 1 << 28

    def __init__(self, rank):
        super().__init__(daemon=True)
        self.rank, self.rounds, self.wrong, self.stopping = rank, 0, [], False
        self.start()

    def run(self):
        call("cuCtxSetCurrent", context)
        sums = {0}
        while max(sums) < self.STOP:
            self.rounds += 1
            sums = all_reduce(self.rounds * (self.rank + 1) + self.stopping * self.STOP)
            if {each % self.STOP for each in sums} != {3 * self.rounds}:
                self.wrong.append(self.rounds)
        self.ended = True

    def stop(self):
        self.stopping = True
        self.join()
        return self.ended, self.wrong, self.rounds


call("cuInit", 0)
call("cuDevicePrimaryCtxRetain", byref(context), 0)
call("cuCtxSetCurrent", context)
call("cuStreamCreate", byref(stream), 1)
call("cuMemAlloc_v2", byref(buffer), u64(8 * WORDS))
os.write(1, b"%d\n" % os.getpid())
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
