"""Stock and fast cycles on a crowded machine: beside busy neighbours, and eight ranks at once.

Usage: python benchmarks/sharing.py [SIZE [REPEAT]]
"""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median

from timing import act, spread

from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.shim import attach, orders, preload, prepare
from ckptscope.experiments.measure.sweep import all_cores, confine
from ckptscope.experiments.measure.workload import Workload
from ckptscope.text import parse_size

RANKS = 8


def together(ranks: list[Workload], fast: bool) -> float:
    for rank in ranks:
        attach.shim_status(rank.pid, orders.Order("CKPTSCOPE_FAST", str(int(fast))))
        rank.refill()
    with ThreadPoolExecutor(len(ranks)) as pool:
        began = time.perf_counter()
        for action in Action:
            for job in [pool.submit(act, rank.pid, action) for rank in ranks]:
                job.result()
        seconds = time.perf_counter() - began
    for rank in ranks:
        assert (
            bool(prepare.await_background(rank.pid).outcomes["restore"].accelerated_bytes) == fast
        )
        assert rank.wrong_words() == 0
    return seconds


def compare(name: str, ranks: list[Workload], cores: int, busy: int, repeat: int) -> None:
    with ExitStack() as stack:
        for rank in ranks:
            confine(rank.pid, cores)
        for _ in range(busy):
            neighbour = stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"]))
            stack.callback(neighbour.kill)
            confine(neighbour.pid, cores)
        stock, fast = zip(
            *((together(ranks, False), together(ranks, True)) for _ in range(repeat)), strict=True
        )
    print(f"{name}, {cores} cores: stock {spread(stock)}, fast {spread(fast)},", end=" ")
    print(f"{median(stock) / median(fast):.1f} times as fast, verified")


def main(size: str = "512MiB", repeat: str = "3") -> None:
    cores = all_cores()
    with ExitStack() as stack, ThreadPoolExecutor(RANKS) as pool:
        ranks = [stack.enter_context(Workload(preload.environment({}))) for _ in range(RANKS)]
        list(pool.map(lambda rank: rank.resize(parse_size(size)), ranks))
        compare("a busy neighbour on each core", ranks[:1], cores, cores, int(repeat))
        compare("a busy neighbour on each core", ranks[:1], 2, 2, int(repeat))
        compare(f"{RANKS} ranks at once", ranks, cores, 0, int(repeat))


if __name__ == "__main__":
    main(*sys.argv[1:])
