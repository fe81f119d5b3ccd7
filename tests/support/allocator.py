"""A CUDA program for the direct path's tests, on the stand-in or on a GPU.

It prints its pid, then evaluates each line that it reads. `blocks` has what each allocation
should hold.
"""

import ctypes
import os
import random
import signal  # noqa: F401 (for the lines that it is sent)
import socket
import struct
import sys
import threading
import time
import zlib
from ctypes import byref, c_void_p
from ctypes import c_uint64 as u64

MIB = 1 << 20
CHUNK = 2 * MIB
ON_DEVICE, ON_HOST = 1, 3
cuda = ctypes.CDLL("libcuda.so.1")
shim = ctypes.CDLL(None)
blocks, handles = {}, {}
rng = random.Random(1)


def call(name, *arguments):
    result = getattr(cuda, name)(*arguments)
    assert result == 0, (name, result)


def floats(kind, count=30011):
    values = [rng.gauss(0, 0.02) for _ in range(count)]
    if kind == "fp16":
        return struct.pack(f"<{count}e", *values)
    return b"".join(struct.pack("<f", value)[2:] for value in values)


def made(kind, length):
    if kind == "deceptive":  # floats only in the tiles that are sized up
        tile = made("bf16", 16384)
        tiles = (tile if i % 32 == 16 else rng.randbytes(16384) for i in range(length // 16384))
        return b"".join(tiles)
    unit = {"zeros": lambda: bytes(1), "random": lambda: rng.randbytes(65521)}
    pattern = unit.get(kind, lambda: floats(kind))()
    return (pattern * (length // len(pattern) + 1))[:length]


def write(address, data):
    call("cuMemcpyHtoD_v2", u64(address), bytes(data), u64(len(data)))
    call("cuStreamSynchronize", None)


def read(address, length):
    data = ctypes.create_string_buffer(length)
    call("cuMemcpyDtoH_v2", data, u64(address), u64(length))
    return data.raw


def fill(address, kind, length=None):
    blocks[address] = bytearray(made(kind, length or len(blocks[address])))
    write(address, blocks[address])
    return address


def raw_allocation(length):
    address = u64()
    call("cuMemAlloc_v2", byref(address), u64(length))
    return address.value


def allocate(mib, kind="random"):
    return fill(raw_allocation(int(mib * MIB)), kind, int(mib * MIB))


def free(address):
    del blocks[address]
    call("cuMemFree_v2", u64(address))


def map_handle(handle, length, address=None):
    base = u64(address or 0)
    if not address:
        call("cuMemAddressReserve", byref(base), u64(length), u64(0), u64(0), u64(0))
    call("cuMemMap", base, u64(length), u64(0), u64(handle), u64(0))
    call("cuMemSetAccess", base, u64(length), struct.pack("3i", 1, 0, 3), u64(1))
    handles[base.value] = handle
    return base.value


def new_handle(mib, location=ON_DEVICE, handle_types=1):
    properties = struct.pack("4i16x", 1, handle_types, location, 0)
    call("cuMemCreate", byref(handle := u64()), u64(mib * MIB), properties, u64(0))
    return handle.value


def create(mib, kind="random", location=ON_DEVICE):
    """Memory that the program maps itself, and could export as a descriptor."""
    return fill(map_handle(new_handle(mib, location), mib * MIB), kind, mib * MIB)


def unmap(address):
    call("cuMemUnmap", u64(address), u64(len(blocks[address])))
    return blocks.pop(address)


def remap(address):
    """To another address, by the handle that the program has had from the start."""
    data = unmap(address)
    blocks[moved := map_handle(handles[address], len(data))] = data
    return moved


def release(handle):
    return cuda.cuMemRelease(u64(handle))


def retain(address):
    handle = u64()
    return cuda.cuMemRetainAllocationHandle(byref(handle), u64(address)) or handle.value


def attribute(number, address):
    """As both functions give it."""
    one, other = u64(), u64()
    call("cuPointerGetAttribute", byref(one), number, u64(address))
    call(
        "cuPointerGetAttributes", 1, byref(u64(number)), byref(ctypes.pointer(other)), u64(address)
    )
    assert one.value == other.value
    return one.value


def access(address, device):
    flags = u64()
    call("cuMemGetAccess", byref(flags), struct.pack("2i", 1, device), u64(address))
    return flags.value


def flip(address, bit):
    at = bit // 8
    blocks[address][at] ^= 1 << bit % 8
    write(address + at, blocks[address][at : at + 1])


def dead(address, first=0, length=None):
    """Tell the shim, and return what it says. `went` then expects those chunks as zeros."""
    shim.ckptscope_dead.restype = u64
    return shim.ckptscope_dead(u64(address + first), u64(length or len(blocks[address]) - first))


def went(address, first, end):
    blocks[address][first:end] = bytes(end - first)


def address_range(address):
    call("cuMemGetAddressRange_v2", byref(base := u64()), byref(length := u64()), u64(address))
    return base.value, length.value


def check():
    """How many allocations have changed."""
    return sum(read(address, len(data)) != data for address, data in blocks.items())


def primary(device=0):
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxSetCurrent", context)
    return context.value


def new_context():
    context = c_void_p()
    call("cuCtxCreate_v2", byref(context), 0, 0)
    return context.value


class Churn:
    """Threads that allocate, fill, check and free, in both ways, and launch kernels meanwhile."""

    def __init__(self, ptx):
        self.module, self.kernel = c_void_p(), c_void_p()
        with open(ptx, "rb") as file:
            self.ptx = file.read()
        call("cuModuleLoadData", byref(self.module), self.ptx)
        call("cuModuleGetFunction", byref(self.kernel), self.module, b"pattern")
        self.rounds, self.failures, self.stopping = 0, [], threading.Event()
        self.threads = [
            threading.Thread(target=self.run, args=(n,), daemon=True) for n in (0, 1, 2)
        ]
        for thread in self.threads:
            thread.start()

    def launch(self, *arguments):
        values = [u64(value) for value in arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        call("cuLaunchKernel", self.kernel, 64, 1, 1, 256, 1, 1, 0, None, pointers, None)

    def one_round(self, number, seed, counter):
        length, handle = CHUNK * (1 + seed % 2), u64()
        if number:
            address = raw_allocation(length)
        else:
            call(
                "cuMemCreate", byref(handle), u64(length), struct.pack("4i16x", 1, 0, 1, 0), u64(0)
            )
            address = map_handle(handle.value, length)
            del handles[address]
        for wrong in (0, counter):
            self.launch(address, length // 8, seed << 20, wrong, 1)
            self.stopping.wait(0.002)
        assert read(counter, 8) == bytes(8), "wrong words"
        if number:
            return call("cuMemFree_v2", u64(address))
        call("cuMemRelease", handle)
        call("cuMemUnmap", u64(address), u64(length))
        call("cuMemAddressFree", u64(address), u64(length))

    def run(self, number):
        try:
            call("cuCtxSetCurrent", c_void_p(context))
            write(counter := raw_allocation(8), bytes(8))
            while not self.stopping.is_set():
                self.rounds += 1
                self.one_round(number, self.rounds, counter)
        except AssertionError as failure:
            self.failures.append(failure)

    def stop(self):
        self.stopping.set()
        for thread in self.threads:
            thread.join()
            while os.path.exists(f"/proc/self/task/{thread.native_id}"):  # `join` returns sooner
                time.sleep(0.001)
        return self.failures, self.rounds


class Graph:
    """On a GPU: a captured kernel that fills memory with a pattern of its own."""

    def __init__(self, ptx, address, mib, seed):
        module, kernel, graph, self.stream, self.ready = (c_void_p() for _ in range(5))
        with open(ptx, "rb") as file:
            call("cuModuleLoadData", byref(module), file.read())
        call("cuModuleGetFunction", byref(kernel), module, b"pattern")
        values = [*map(u64, (address, mib * MIB // 8, seed << 40, 0, 1))]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        call("cuStreamCreate", byref(self.stream), 1)
        call("cuStreamBeginCapture_v2", self.stream, 0)
        call("cuLaunchKernel", kernel, 64, 1, 1, 256, 1, 1, 0, self.stream, pointers, None)
        call("cuStreamEndCapture", self.stream, byref(graph))
        call("cuGraphInstantiateWithFlags", byref(self.ready), graph, u64(0))

    def run(self):
        call("cuGraphLaunch", self.ready, self.stream)
        call("cuStreamSynchronize", self.stream)


class Copiers:
    """Threads that copy to and from an allocation of their own, without a pause."""

    def __init__(self):
        self.rounds, self.failures, self.stopping = 0, [], threading.Event()
        addresses = [raw_allocation(CHUNK) for _ in range(3)]
        self.threads = [threading.Thread(target=self.run, args=[a], daemon=True) for a in addresses]
        for thread in self.threads:
            thread.start()

    def run(self, address):
        try:
            call("cuCtxSetCurrent", c_void_p(context))
            while not self.stopping.is_set():
                write(address, data := os.urandom(64))
                assert read(address, 64) == data, "wrong bytes"
                self.rounds += 1
        except AssertionError as failure:
            self.failures.append(str(failure))

    stop = Churn.stop


def add_memset_node(address):
    graph, node = c_void_p(), c_void_p()
    call("cuGraphCreate", byref(graph), 0)
    parameters = struct.pack("QQIIQQ", address, 0, 0, 4, 1, 1)
    return cuda.cuGraphAddMemsetNode(
        byref(node), graph, None, u64(0), parameters, c_void_p(context)
    )


class LegacyHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def export(handle):
    call("cuMemExportToShareableHandle", byref(fd := ctypes.c_int()), u64(handle), 1, u64(0))
    return fd.value


def import_descriptor(fd):
    call("cuMemImportFromShareableHandle", byref(handle := u64()), u64(fd), 1)
    return handle.value


def legacy_handle(address):
    call("cuIpcGetMemHandle", byref(handle := LegacyHandle()), u64(address))
    return bytes(handle)


def open_legacy(handle):
    call("cuIpcOpenMemHandle_v2", byref(address := u64()), LegacyHandle.from_buffer_copy(handle), 1)
    return address.value


def send_descriptor(line, fd):
    """Send it over the Unix socket with the descriptor `line`, and close it here."""
    with socket.socket(fileno=os.dup(line)) as peer:
        socket.send_fds(peer, [b"-"], [fd])
    os.close(fd)


def receive_descriptor(line):
    with socket.socket(fileno=os.dup(line)) as peer:
        return socket.recv_fds(peer, 1, 1)[1][0]


def map_descriptor(fd, mib):
    handle = import_descriptor(fd)
    os.close(fd)
    return map_handle(handle, mib * MIB)


def digest(address, mib):
    return zlib.crc32(read(address, int(mib * MIB)))


def digest_unless_lost(address, mib):
    chunks = range(address, address + mib * MIB, CHUNK)
    lost = any(cuda.cuMemcpyDtoH_v2(byref(u64()), u64(at), u64(8)) for at in chunks)
    return None if lost else digest(address, mib)


class Meetings(threading.Thread):
    """On the stand-in: kernels that each wait for those of all other ranks, after a pause."""

    def __init__(self, counter, ranks, longest_pause_s):
        super().__init__(daemon=True)
        self.counter, self.ranks, self.longest_pause_s = counter, ranks, longest_pause_s
        self.rounds = 0
        self.start()

    def run(self):
        cuda.standin_awaits_ranks.restype = ctypes.c_bool
        while True:
            time.sleep(rng.random() * self.longest_pause_s)
            call("cuLaunchMeeting", u64(self.counter), u64((self.rounds + 1) * self.ranks))
            while cuda.standin_awaits_ranks():
                time.sleep(0.0005)
            self.rounds += 1


def in_child(function):
    """What `function` returns in a forked child, as an exit status."""
    if not (pid := os.fork()):
        os._exit(int(function() or 0))
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def child_loses_page(address):
    """Map a page there, if that is free, and see whether a child has it."""
    private_without_replacing, libc = 0x100022, ctypes.CDLL(None)
    page = c_void_p(address), u64(4096)
    if libc.mmap(*page, 3, private_without_replacing, -1, u64(0)) == -1:
        return False
    lost = in_child(lambda: libc.msync(*page, 1) != 0)
    libc.munmap(*page)
    return lost


def child_loses_descriptor(number):
    os.dup2(0, number)
    lost = in_child(lambda: not os.path.lexists(f"/proc/self/fd/{number}"))
    os.close(number)
    return lost


call("cuInit", 0)
context = primary()
os.write(1, b"%d\n" % os.getpid())
for line in sys.stdin:
    print(repr(eval(line)), flush=True)
