"""What our client adds: a whole `--get-state` call beside a bare Python start, and the preflight.

It starts the built-in workload. Calls are interleaved, and the medians are given.

Usage: python benchmarks/client_overhead.py [CALLS]
"""

import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

from ckptscope import Process
from ckptscope.checkpoint.admission import gpuroom, hostroom, needs
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.host import nvml
from ckptscope.experiments.measure.workload import Workload


def medians(count: int, jobs: dict[str, Callable[[], object]]) -> list[float]:
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(count):
        for name, job in jobs.items():
            began = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - began)
    for name, taken in times.items():
        print(f"{name:28} {statistics.median(taken) * 1e3:6.1f} ms")
    return [statistics.median(taken) for taken in times.values()]


def running(*command: object) -> Callable[[], object]:
    return lambda: subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def main(calls: str = "30") -> None:
    with Workload() as workload:
        workload.resize(1 << 20)
        client, utility = Client(workload.pid), shutil.which("ckptscope-cuda-checkpoint")
        bare, ours = medians(
            int(calls),
            {
                "python -c pass": running(sys.executable, "-c", "pass"),
                "utility --get-state": running(utility, "--get-state", "--pid", workload.pid),
            },
        )
        print(f"ratio {ours / bare:.2f}")

        def around_checkpoint() -> None:
            hostroom.check([client], gpus := nvml.gpus())
            needs.record(client, gpus, needs.Circumstances({}, ()))

        def before_restore() -> None:
            with gpuroom.admitted([client], {}):
                pass

        medians(
            10, {"state, in process": client.state, "checkpoint's preflight": around_checkpoint}
        )
        Process(workload.pid).toggle()
        medians(10, {"restore's preflight": before_restore})


if __name__ == "__main__":
    main(*sys.argv[1:])
