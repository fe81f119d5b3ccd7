"""Boost a running serving engine: cycle time, logits and throughput, before and after.

Needs PyTorch and the `attach` extra.

Usage: python benchmarks/serving.py [LAYERS [REPEAT [nccl|no-nccl]]]
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import Any

from timing import act, spread

from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import attach, prepare


def compare(engine: subprocess.Popen[str], repeat: int) -> None:
    def ask(question: str) -> Any:
        assert engine.stdin and engine.stdout
        print(question, file=engine.stdin, flush=True)
        return next(json.loads(line[7:]) for line in engine.stdout if line.startswith("answer "))

    def measure(name: str) -> tuple[float, float]:
        seconds, rates = [], []
        for _ in range(repeat):
            seconds.append(act(worker, *Action))
            assert ask("logits") == logits
            rates += [ask("throughput") for _ in range(2)]
        print(f"{name}: cycle {spread(seconds)}, {spread(rates, 'tokens/s')}, logits identical")
        return median(seconds), median(rates)

    def threads() -> list[str]:
        tasks = procfs.numbered(f"/proc/{worker}/task")
        return sorted(procfs.read(f"/proc/{worker}/task/{tid}/comm") for tid in tasks)

    logits = ask("logits")
    (worker,) = attach.cuda_processes(engine.pid, tree=True)
    assert worker != engine.pid
    stock_s, plain_rate = measure("plain")
    before, began = threads(), time.perf_counter()
    boost = [sys.executable, "-m", "ckptscope", "boost", "--tree", "--pid", str(engine.pid)]
    subprocess.run(boost, check=True)
    print(f"boost took {time.perf_counter() - began:.2f} s; same threads: {threads() == before}")
    fast_s, boosted_rate = measure("boosted")
    print(f"{stock_s / fast_s:.1f} times as fast; throughput {boosted_rate / plain_rate - 1:+.2%}")
    print(*prepare.await_background(worker).outcomes.values(), sep="\n")


def main(layers: str = "32", repeat: str = "3", nccl: str = "nccl") -> None:
    command = [sys.executable, str(Path(__file__).with_name("engine.py")), layers, nccl]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as engine:
        try:
            compare(engine, int(repeat))
        finally:
            os.killpg(engine.pid, signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
