"""What recording adds to a stock cycle on a real GPU.

One workload is cycled with recording off and on, in alternating order: two processes can differ by
more than recording costs. The time is the client's, from asking for the lock until the unlock is
answered.

Usage: python benchmarks/recording_overhead.py [SIZE [PAIRS]]
"""

import statistics
import sys
import tempfile
from pathlib import Path

from timing import act

from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.shim import preload
from ckptscope.experiments.measure.workload import Workload
from ckptscope.text import parse_size
from ckptscope.tracer import recording
from ckptscope.tracer.capture.reader import CaptureFile


def cycle_seconds(workload: Workload) -> float:
    workload.refill()
    seconds = act(workload.pid, *Action)
    assert workload.wrong_words() == 0
    return seconds


def main(size: str = "1GiB", pairs: str = "20") -> None:
    times: dict[str, list[float]] = {"plain": [], "recorded": []}
    calls = dropped = 0
    with (
        tempfile.TemporaryDirectory() as folder,
        Workload(preload.environment({"CKPTSCOPE_FAST": "0"})) as workload,
    ):
        output = Path(folder, "overhead.ckpt")
        workload.resize(parse_size(size))
        cycle_seconds(workload)  # the first touch of a virtual machine's memory is slow
        for pair in range(int(pairs)):
            for name in sorted(times, reverse=bool(pair % 2)):
                if name == "plain":
                    times[name].append(cycle_seconds(workload))
                    continue
                with recording.of_processes([workload.pid], output) as recorded:
                    times[name].append(cycle_seconds(workload))
                calls += recorded.calls
                dropped += CaptureFile(output).meta["dropped"]

    for name, listed in times.items():
        print(f"{name:9}", *(f"{seconds:.3f}" for seconds in listed), "s")
    added = [b / a - 1 for a, b in zip(*times.values(), strict=True)]
    print(
        f"added: median {statistics.median(added):+.2%}, mean {statistics.mean(added):+.2%} "
        f"(standard error {statistics.stdev(added) / len(added) ** 0.5:.2%}), "
        f"from {min(added):+.2%} to {max(added):+.2%}; {calls} calls, {dropped} dropped"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
