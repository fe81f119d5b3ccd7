"""A process in which libcuda takes commands though it was never initialised: vLLM's API server."""

import json
import sys

from ckptscope import Job
from support.direct import Program
from support.standin import CKPTSCOPE, MIB, Target

LOADER = """
import ctypes, os, sys
cuda = ctypes.CDLL("libcuda.so.1")
cuda.standin_start_service_only()
print(os.getpid(), flush=True)
for line in sys.stdin:
    print(eval(line), flush=True)
"""
ALLOCATE = """[
    cuda.cuInit(0),
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context := ctypes.c_void_p()), 0),
    cuda.cuCtxSetCurrent(context),
    cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_uint64(4 << 20)),
]""".replace("\n", "")


def test_it_has_the_shim_passes_through_every_operation_and_can_begin_later(world, disk):
    front = Target(world.popen([*CKPTSCOPE, "run", "--direct", "--", sys.executable, "-c", LOADER]))
    found = json.loads(world.run([*CKPTSCOPE, "doctor", "--json", "--pid", front.pid]).stdout)
    assert [f["level"] for f in found if f["check"] in ("accelerator", "direct")] == ["ok"] * 2
    worker = Program(world)
    worker("allocate(4)")
    job = Job([front.pid, worker.pid])
    for how in ({"keep_context": True}, {"keep_context": True, "free": 1}, {"store": disk}, {}):
        job.suspend(**how)
        assert job.state() == ("parked" if "keep_context" in how else "checkpointed")
        job.resume()
    assert worker.intact() and front.ask(ALLOCATE) == "[0, 0, 0, 0]"
    assert Program.order(front).tracked_bytes == 4 * MIB
