"""Time the commands that read a capture, on large ones.

The captures repeat a real one, bytes and pipe traffic included: tests/data/small.jsonl.xz, which is
nearly all ioctls, and tests/data/stalled.ckpt, which is nearly all copies. Readers decode
equal calls once, so the second is also built with other threads and addresses in each repetition.

Usage: python benchmarks/reading.py [CALLS...]    (default: 1000000)
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ckptscope.tracer.capture import jsonl, writer
from ckptscope.tracer.capture.reader import Block, CaptureFile
from ckptscope.tracer.capture.records import Kind, join_rows

DATA = Path(__file__).parent.parent / "tests/data"
RUNS = 3
COMMANDS = {
    "hist": "-m ckptscope hist {0}",
    "show, first line": "-m ckptscope show {0}",
    "diff": "-m ckptscope diff {0} {0}",
    "objects": "-m ckptscope objects {0}",
    "explain": "-m ckptscope explain {0}",
    "open().calls": "-c print(len(__import__('ckptscope').open('{0}').calls))",
}


def build(sample: CaptureFile, path: Path, calls: int, varied: bool) -> int:
    blocks = list(sample.blocks())
    if (
        len(rows := join_rows(block.rows for block in blocks)) < 4096
    ):  # as the writer would join them
        blocks = [Block(rows, b"".join(block.parts for block in blocks), sample.paths)]
    period = int(rows["end_ns"].max() - rows["start_ns"].min()) + 1000
    with writer.create(path, sample.meta | {"cycles": []}) as capture:
        for name in sample.paths:
            capture.path_index(name)
        for shift in range(0, period * -(-calls // len(rows)), period):
            for block in blocks:
                later = block.rows.copy()
                later["start_ns"] += shift
                later["end_ns"] += shift
                later["tid"] += varied * shift // period
                later["addr"][later["kind"] == Kind.COPY] += varied * shift // period << 40
                capture.add_block(later, block.parts)
    return capture.count


def measure(*arguments: str, first_line_only: bool) -> tuple[float, float, float]:
    """Seconds on the clock, seconds of processor time, and peak MB, start-up included."""
    began = time.perf_counter()
    command = [sys.executable, *arguments]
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
        small, large = Path(folder, "small.ckpt"), Path(folder, "large.ckpt")
        stalled = DATA / "stalled.ckpt"
        jsonl.import_jsonl(DATA / "small.jsonl.xz", small)
        for calls in map(int, sys.argv[1:] or ["1000000"]):
            for sample, varied in ((small, False), (stalled, False), (stalled, True)):
                count = build(CaptureFile(sample), large, calls, varied)
                print(f"{count} calls from {sample.name}{', varied' * varied}; medians of {RUNS}")
                for label, command in COMMANDS.items():
                    words, first = command.format(large).split(), "first line" in label
                    runs = [measure(*words, first_line_only=first) for _ in range(RUNS)]
                    wall, cpu, memory = map(statistics.median, zip(*runs, strict=True))
                    print(
                        f"  {label}: {wall:.2f} s ({cpu:.2f} s of CPU), {memory:.0f} MB", flush=True
                    )


if __name__ == "__main__":
    main()
