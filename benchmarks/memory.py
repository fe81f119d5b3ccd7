"""How much host memory an image takes with --skip-zeros and with --spill, and at what speed.

Usage: python benchmarks/memory.py zeros [SIZE [REPEAT]]
       python benchmarks/memory.py spill FOLDER [SIZE [MAX_RAM [REPEAT]]]
"""

import ctypes
import mmap
import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

from timing import act, spread

from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import attach, orders, preload, prepare
from ckptscope.checkpoint.shim.options import Options
from ckptscope.experiments.measure.workload import Workload
from ckptscope.text import GIB, MIB, parse_size

CACHESTAT = 451  # the system call; Linux 6.5
DISK_BLOCK, DISK_THREADS = 16 * MIB, 8


def anonymous(pid: int) -> int:
    return procfs.memory_bytes(pid, "RssAnon")


def cached(pid: int) -> int:
    """Page cache, mapped or not, of the process's nameless files."""
    total = 0
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "/#" in os.readlink(link):
                with link.open("rb") as file:
                    everything, counts = (ctypes.c_uint64 * 2)(), (ctypes.c_uint64 * 5)()
                    assert not ctypes.CDLL(None).syscall(
                        CACHESTAT, file.fileno(), everything, counts, 0
                    )
                total += counts[0] * mmap.PAGESIZE
    return total


@contextmanager
def watching(pid: int, idle: int, peaks: list[float]) -> Iterator[None]:
    """Adds to `peaks` the most GiB above `idle` that were seen, looking every 20 ms."""
    done, seen = threading.Event(), [0]

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(anonymous(pid) + cached(pid) - idle)

    with ThreadPoolExecutor() as pool:
        watcher = pool.submit(watch)
        try:
            yield
        finally:
            done.set()
        watcher.result()
    peaks.append(max(seen) / GIB)


def cycle(workload: Workload, idle: int, peaks: list[float]) -> tuple[float, float]:
    with watching(workload.pid, idle, peaks):
        out = act(workload.pid, Action.LOCK, Action.CHECKPOINT)
        back = act(workload.pid, Action.RESTORE, Action.UNLOCK)
    prepare.await_background(workload.pid)
    assert workload.wrong_words() == 0
    return out, back


def zeros(size: str = "32GiB", repeat: str = "3") -> None:
    with Workload(preload.environment({})) as workload:
        workload.resize(parse_size(size))
        idle, medians = anonymous(workload.pid), []
        for name, zero_share, settings, runs in (
            ("full, buffer kept", 0.0, Options(keep=True).settings(), 1),
            ("full, skip-zeros", 0.0, Options(skip_zeros=True).settings(), 1),
            ("3/4 zeros, skip-zeros", 0.75, {}, int(repeat)),
            ("3/4 zeros, stock", 0.75, {"CKPTSCOPE_FAST": "0"}, int(repeat)),
        ):
            attach.shim_status(workload.pid, *orders.settings(settings))
            seconds, peaks = list[float](), list[float]()
            for _ in range(runs):
                workload.refill(zero_share)
                seconds.append(sum(cycle(workload, idle, peaks)))
            accelerated = attach.shim_status(workload.pid).outcomes["checkpoint"].accelerated_bytes
            print(f"{name}: {spread(seconds)}, peak {spread(peaks, 'GiB')},", end=" ")
            print(f"{accelerated / GIB:.1f} GiB accelerated, verified")
            medians.append(median(seconds))
    print(f"{medians[-1] / medians[-2]:.1f} times as fast as stock")


def disk_rates(folder: str, length: int) -> list[float]:
    """GiB/s written and read: a preallocated file in order, by direct I/O, several blocks deep."""
    block = mmap.mmap(-1, DISK_BLOCK, mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)
    block.write(os.urandom(DISK_BLOCK))
    rates = []
    with tempfile.TemporaryFile(dir=folder) as file, ThreadPoolExecutor(DISK_THREADS) as pool:
        os.posix_fallocate(file.fileno(), 0, length)
        fd = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_DIRECT)
        for call in (os.pwritev, os.preadv):
            began = time.perf_counter()
            jobs = [pool.submit(call, fd, [block], at) for at in range(0, length, DISK_BLOCK)]
            rates.append(sum(job.result() for job in jobs) / GIB / (time.perf_counter() - began))
        os.close(fd)
    return rates


def spill(folder: str, size: str = "16GiB", max_ram: str = "2GiB", repeat: str = "3") -> None:
    options = Options(spill=Path(folder), max_ram=parse_size(max_ram))
    ours, disk, peaks = [], [], list[float]()
    with Workload(preload.environment(options.settings())) as workload:
        workload.resize(parse_size(size))
        idle = anonymous(workload.pid)
        for _ in range(int(repeat)):
            workload.refill()
            seconds = cycle(workload, idle, peaks)
            outcome = attach.shim_status(workload.pid).outcomes["checkpoint"]
            ours.append([outcome.spilled_bytes / GIB / phase for phase in seconds])
            disk.append(disk_rates(folder, min(outcome.spilled_bytes, 4 * GIB)))
    print(f"{outcome}\npeak with page cache {spread(peaks, 'GiB')}, verified")
    for index, phase in enumerate(("checkpoint", "restore")):
        rates, limits = [run[index] for run in ours], [run[index] for run in disk]
        print(f"{phase}: spilled bytes over the whole phase {spread(rates, 'GiB/s')};", end=" ")
        print(f"disk {spread(limits, 'GiB/s')}; {median(rates) / median(limits):.0%}")


if __name__ == "__main__":
    (zeros if sys.argv[1] == "zeros" else spill)(*sys.argv[2:])
