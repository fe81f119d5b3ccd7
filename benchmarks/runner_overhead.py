"""What this version's client adds to a cycle and to a command's start, beside another version's.

Both drive the same built-in workload, in turns, and the medians are given. The driver's own time
varies by more than the difference, so a cycle is also given without the time spent waiting for the
driver's replies to the four actions.

Usage: python benchmarks/runner_overhead.py OTHER_CHECKOUT [CYCLES]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ckptscope
from ckptscope.experiments.measure.workload import Workload

# For each line that it reads, this makes a cycle and prints the whole time and the client's part.
CYCLER = """
import sys, time, ckptscope
from importlib import import_module, util
name = "ckptscope.checkpoint.driver"
pipe = import_module((name if util.find_spec(name) else "ckptscope.checkpoint") + ".pipe")
ask, waits = pipe.Connection.ask, []

def timed(self, message, *more):
    began = time.perf_counter()
    answer = ask(self, message, *more)
    waits.append((time.perf_counter() - began) * (message[0] == 2))
    return answer

pipe.Connection.ask = timed
job = ckptscope.Job([int(sys.argv[1])])
for line in sys.stdin:
    waits.clear()
    began = time.perf_counter()
    job.suspend()
    job.resume()
    whole = time.perf_counter() - began
    print(whole, whole - sum(waits), flush=True)
"""
# Without `site`, so that an installed ckptscope cannot take the place of the checkout's.
PYTHON = [sys.executable, "-S", "-P"]


def compare(name: str, times: list[list[float]]) -> None:
    other, ours = (statistics.median(each) * 1e3 for each in times)
    change = f"{ours - other:+6.1f} ms, {ours / other - 1:+.1%}"
    print(f"{name:38} {other:7.1f} -> {ours:7.1f} ms  ({change})", flush=True)


def cycles(pid: int, environments: list[dict[str, str]], count: int) -> None:
    command, pipe = [*PYTHON, "-c", CYCLER, str(pid)], subprocess.PIPE
    clients = [
        subprocess.Popen(command, env=e, stdin=pipe, stdout=pipe, text=True) for e in environments
    ]
    found: list[list[list[float]]] = [[], []]
    for _ in range(count + 1):
        for client, times in zip(clients, found, strict=True):
            assert client.stdin and client.stdout
            print(file=client.stdin, flush=True)
            times.append([*map(float, client.stdout.readline().split())])
    for client in clients:
        client.communicate()
    for column, name in enumerate(("a cycle, whole", "a cycle, the client's part")):
        compare(name, [[row[column] for row in times[1:]] for times in found])


def starts(pid: int, environments: list[dict[str, str]], count: int) -> None:
    """Time whole commands that take the driver next to no time."""
    for name, pair in {
        "ckptscope lock, then unlock": ("lock", "unlock"),
        "ckptscope resume, with nothing to do": ("resume",),
        "ckptscope state": ("state",),
    }.items():
        times: list[list[float]] = [[], []]
        for _ in range(count + 1):
            for environment, taken in zip(environments, times, strict=True):
                began = time.perf_counter()
                for verb in pair:
                    command = [*PYTHON, "-m", "ckptscope", verb, "--pid", str(pid)]
                    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
                taken.append((time.perf_counter() - began) / len(pair))
        compare(name, [taken[1:] for taken in times])


def main(other: str, count: str = "10") -> None:
    sources = (Path(other, "src").resolve(), Path(ckptscope.__file__).parents[1])
    if not (sources[0] / "ckptscope").is_dir():
        sys.exit(f"{other} is not a checkout of ckptscope.")
    print(f"{sources[0]} -> {sources[1]}")
    with Workload() as workload, tempfile.TemporaryDirectory() as bytecode:
        plain = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
        environments = [plain | {"PYTHONPATH": str(source)} for source in sources]
        workload.resize(1 << 20)
        cycles(workload.pid, environments, int(count))
        starts(workload.pid, environments, 2 * int(count))


if __name__ == "__main__":
    if not 2 <= len(sys.argv) <= 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
