"""What the gate adds to one call of the driver's: cuStreamIsCapturing, which does next to nothing.

It needs cc and a GPU. Plain runs and runs on the direct path take turns.

Usage: python benchmarks/gate.py [ROUNDS]
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from timing import spread

LOOP = """
import ctypes, sys
cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
cuda.cuCtxSetCurrent(context)
loop = ctypes.CDLL(sys.argv[1]).nanoseconds_a_call
loop.restype = ctypes.c_double
print(min(loop(cuda.cuStreamIsCapturing, ctypes.c_long(200_000)) for _ in range(5)))
"""
WAYS = {"plain": [], "direct": [sys.executable, "-m", "ckptscope", "run", "--direct", "--"]}


def main(rounds: int = 5) -> None:
    times: dict[str, list[float]] = {name: [] for name in WAYS}
    with tempfile.TemporaryDirectory() as folder:
        source, library = str(Path(__file__).with_suffix(".c")), f"{folder}/loop.so"
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
        for name, prefix in [*WAYS.items()] * rounds:
            command = [*prefix, sys.executable, "-c", LOOP, library]
            times[name].append(float(subprocess.check_output(command)))
            assert times[name][-1] > 0, "the call failed"
    for name, found in times.items():
        print(f"{name}: {spread(found, 'ns')}")
    print(f"the gate adds {median(times['direct']) - median(times['plain']):.1f} ns")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
