"""A CUDA program for the GPU tests: prints its pid, then evaluates each line it reads.

Usage: tenant.py MIB [CHILDREN]. With children it is their launcher, and uses no CUDA itself.
"""

import contextlib
import ctypes
import os
import subprocess
import sys

from ckptscope.errors import Error
from ckptscope.experiments.measure.cuda import Cuda, u64
from ckptscope.experiments.measure.worker import Worker

SPIN = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry spin(.param .u64 ns) {
    .reg .pred %early;
    .reg .u64 %now, %end;
    ld.param.u64 %end, [ns];
    mov.u64 %now, %globaltimer;
    add.u64 %end, %end, %now;
again:
    mov.u64 %now, %globaltimer;
    setp.lt.u64 %early, %now, %end;
    @%early bra again;
    ret;
}
"""
taken = []


def check():
    return worker.check(os.getpid() % 1000 + 3)


def spin(seconds):
    """Start a kernel that runs this long, and do not wait for it."""
    kernel, ns = cuda.load_kernel(SPIN, "spin"), u64(int(seconds * 1e9))
    arguments = (ctypes.c_void_p * 1)(ctypes.addressof(ns))
    cuda.call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, arguments, None)


def fill_card(leave_mib=0):
    spared = cuda.allocate(leave_mib << 20) if leave_mib else None
    for shift in range(36, 20, -1):
        with contextlib.suppress(Error):
            while True:
                taken.append(cuda.allocate(1 << shift))
    if spared:
        cuda.call("cuMemFree_v2", u64(spared))


def release():
    while taken:
        cuda.call("cuMemFree_v2", u64(taken.pop()))


def relay(index, code):
    print(code, file=children[index].stdin, flush=True)
    return children[index].stdout.readline().strip()


if sys.argv[2:]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, *sys.argv[:2]]
    children = [subprocess.Popen(command, **pipes) for _ in range(int(sys.argv[2]))]
    pids = [int(child.stdout.readline()) for child in children]
else:
    worker, cuda = Worker(), Cuda()
    worker.resize(int(sys.argv[1]) << 20)
    worker.fill(os.getpid() % 1000 + 3)
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
