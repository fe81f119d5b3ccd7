"""Time `hist` and the first line of `show` on large captures.

The captures repeat the cycle of tests/data/small.jsonl.xz, bytes and pipe traffic included.

Usage: python benchmarks/reading.py [CALLS...]    (default: 1000000 10000000)
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ckptscope.tracer.capture import jsonl, writer
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import join_rows

SAMPLE = Path(__file__).parent.parent / "tests/data/small.jsonl.xz"
RUNS = 3
COPIES = 2  # of the sample in a block: about the 4 MiB at which the writer ends one


def build(sample: CaptureFile, path: Path, calls: int) -> None:
    blocks = list(sample.blocks())
    rows, parts = join_rows(b.rows for b in blocks), b"".join(b.parts for b in blocks)
    period = int(rows["end_ns"].max() - rows["start_ns"].min()) + 1000
    with writer.create(path, sample.meta) as capture:
        for name in sample.paths:
            capture.path_index(name)
        while capture.count < calls:
            copies = []
            for _ in range(COPIES):
                copies.append(rows.copy())
                rows["start_ns"] += period
                rows["end_ns"] += period
            capture.add_block(join_rows(copies), parts * COPIES)


def measure(*arguments: str, first_line_only: bool) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of processor time, and peak MB, start-up included."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "ckptscope", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        output = child.stdout.readline() if first_line_only else child.stdout.read()
        seconds = time.perf_counter() - began
        child.stdout.close()
        _, status, usage = os.wait4(child.pid, 0)
    if status or not output:
        sys.exit(f"{' '.join(command)} failed")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        sample, large = Path(folder, "sample.ckpt"), Path(folder, "large.ckpt")
        jsonl.import_jsonl(SAMPLE, sample)
        for calls in map(int, sys.argv[1:] or ["1000000", "10000000"]):
            build(CaptureFile(sample), large, calls)
            print(f"{calls} calls, {large.stat().st_size / 1e6:.0f} MB; medians of {RUNS}")
            for label, command in (("hist", "hist"), ("show, first line", "show")):
                first = command == "show"
                runs = [measure(command, str(large), first_line_only=first) for _ in range(RUNS)]
                wall, cpu, memory = map(statistics.median, zip(*runs, strict=True))
                print(f"  {label}: {wall:.2f} s ({cpu:.2f} s of CPU), {memory:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
