"""Time `ckptscope image map` on the built-in workload, and measure its peak memory.

Usage: python benchmarks/image_map.py [SIZE]     (default: 8GiB; it needs a GPU)

Each run is the whole command, start-up included. The data is dense, which is the slowest kind.
"""

import json
import os
import statistics
import subprocess
import sys
import time

from ckptscope import Process, text
from ckptscope.checkpoint.shim import preload
from ckptscope.experiments.measure.workload import Workload
from ckptscope.tracer import host

RUNS = 3


def timed(pid: int, cores: set[int]) -> tuple[float, int, int]:
    """Seconds, peak resident bytes, and the bytes that it mapped."""
    command = [sys.executable, "-m", "ckptscope", "image", "map", "--pid", str(pid), "--json"]
    began = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        os.sched_setaffinity(child.pid, cores)
        assert child.stdout
        mapped = json.load(child.stdout)
        usage = os.wait4(child.pid, 0)[2]
    return time.monotonic() - began, usage.ru_maxrss << 10, mapped["bytes"]


def main() -> None:
    machine, allowed = host.describe(), sorted(os.sched_getaffinity(0))
    print(", ".join(str(machine.get(key)) for key in ("gpu", "driver", "cpu")))
    with Workload(preload.environment({"CKPTSCOPE_FAST": "1"})) as workload:
        workload.resize(text.parse_size(sys.argv[1] if sys.argv[1:] else "8GiB"))
        process = Process(workload.pid)
        process.toggle()
        for count in sorted({len(allowed), min(2, len(allowed))}, reverse=True):
            runs = [timed(workload.pid, set(allowed[:count])) for _ in range(RUNS)]
            seconds, peaks, lengths = zip(*runs, strict=True)
            median = statistics.median(seconds)
            print(
                f"{count} cores: {text.size(lengths[0])} in {median:.2f} s "
                f"({min(seconds):.2f} to {max(seconds):.2f}), {text.rate(lengths[0] / median)}, "
                f"peak {max(peaks) / 1e6:.0f} MB",
                flush=True,
            )
        process.toggle()
        print(f"Wrong words after the restore: {workload.wrong_words()}")


if __name__ == "__main__":
    main()
