"""What recording adds to one small ioctl, beside strace. It needs cc and strace, and no GPU.

Each round runs the same loop plainly, under `trace`, under `trace --stacks` and under strace. The
loop times itself, so start-up and writing the capture afterwards are not counted.

Usage: python benchmarks/small_calls.py [CALLS [ROUNDS]]
"""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from ckptscope.tracer.capture.reader import CaptureFile

OFF_STACK = "trace, off stack"  # parameters whose pointer the recorder has to check
LOOP = """
import ctypes, sys
folder, count, on_stack = sys.argv[1], ctypes.c_long(int(sys.argv[2])), int(sys.argv[3])
loop = ctypes.CDLL(folder + "/libcuda.so.1").nanoseconds_a_call
loop.restype = ctypes.c_double
print(loop(f"{folder}/nvidiactl".encode(), count, on_stack))
"""


def nanoseconds(prefix: list[str], folder: str, calls: int, on_stack: bool) -> float:
    command = [*prefix, sys.executable, "-S", "-c", LOOP, folder, str(calls), str(int(on_stack))]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def main(calls: int = 200_000, rounds: int = 7) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, capture = Path(__file__).with_suffix(".c"), f"{folder}/calls.ckpt"
        build = ["cc", "-O2", "-shared", "-fPIC", "-o", f"{folder}/libcuda.so.1", str(source)]
        subprocess.run(build, check=True)
        trace = [sys.executable, "-m", "ckptscope", "trace", "-o", capture]
        ways = {
            "plain": ([], calls),
            "trace": ([*trace, "--"], calls),
            OFF_STACK: ([*trace, "--"], calls),
            "trace --stacks": ([*trace, "--stacks", "--"], calls // 10),
            "strace": (["strace", "-f", "-e", "trace=ioctl", "-o", f"{folder}/log"], calls // 10),
        }
        times: dict[str, list[float]] = {name: [] for name in ways}
        for _ in range(rounds):
            for name, (prefix, count) in ways.items():
                times[name].append(nanoseconds(prefix, folder, count, name != OFF_STACK))
                if name.startswith("trace"):
                    assert len(CaptureFile(capture).rows()) == count + 1

    plain = statistics.median(times["plain"])
    added = {name: statistics.median(found) - plain for name, found in times.items()}
    for name, found in times.items():
        spread = f"{min(found):.0f} to {max(found):.0f}"
        print(f"{name:16} {plain + added[name]:7.0f} ns a call ({spread}), {added[name]:+.0f} ns")
    print(f"strace adds {added['strace'] / added['trace']:.0f} times as much as trace")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
