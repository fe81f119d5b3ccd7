"""A cold start from a CRIU dump, stock and accelerated, through our stand-in utility.

Each process is dumped once, and then restored from that dump with its images dropped from the page
cache and with them cached, in turns. It checks its GPU data each time. The split of each time comes
from CRIU's log and statistics. Needs root, and CRIU 4 with its CUDA plugin.

Usage: python benchmarks/criu_cold_start.py SIZE [CRIU and its options...]
"""

import ctypes
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from ckptscope import text
from ckptscope.checkpoint.accelerator import preload
from ckptscope.checkpoint.driver import control

ROUNDS = 3
_PR_SET_CHILD_SUBREAPER = 36
_TARGET = """
import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
from ckptscope.experiments.measure.worker import Worker
worker = Worker()
worker.resize(int(sys.argv[1]))
worker.fill(7)
while True:
    with open("checking", "w") as file:
        file.write(str(worker.check(7)))
    os.rename("checking", "wrong")
    signal.sigwait([signal.SIGUSR1])
"""


def verify(folder: Path) -> None:
    answer, deadline = folder / "wrong", time.monotonic() + 30
    while not answer.exists():
        assert time.monotonic() < deadline, "the target does not answer"
        time.sleep(0.01)
    assert answer.read_text() == "0", "its data changed"
    answer.unlink()


class Times(NamedTuple):
    total: float
    gpu: float
    disk: float

    def __str__(self) -> str:
        return (
            f"{self.total:6.2f} s = GPU {self.gpu:5.2f} + CRIU's disk {self.disk:5.2f} "
            f"+ the rest {self.total - self.gpu - self.disk:.2f}"
        )


def criu(command: list[str], images: Path, *arguments: str) -> tuple[float, str]:
    """Seconds, and the log followed by the statistics."""
    options = ["-D", images, "-v4", "-o", "log", "--display-stats"]
    began = time.perf_counter()
    done = subprocess.run([*command, *arguments, *options], stdout=subprocess.PIPE, timeout=300)
    seconds, log = time.perf_counter() - began, (images / "log").read_text()
    if done.returncode:
        sys.exit("\n".join(line for line in log.splitlines() if re.search("Error|cuda_", line)))
    return seconds, log + done.stdout.decode()


def gpu_seconds(log: str, opening: str) -> float:
    """From the plugin's line until CRIU has stopped the service thread again."""
    begin = re.search(rf"\(([\d.]+)\).*cuda_plugin: {opening}", log)
    assert begin, "the CUDA plugin did not run"
    end = re.search(r"\(([\d.]+)\)(?!.*cuda_plugin)", log[begin.end() :])
    assert end
    return float(end[1]) - float(begin[1])


def writing_seconds(log: str) -> float:
    """CRIU does not wait for the disk, so this ends when the page cache has the last page."""
    written = re.search(r"Memory write time: (\d+) us", log)
    assert written, "CRIU printed no statistics"
    return int(written[1]) / 1e6


def reading_seconds(log: str) -> float:
    """Each read also faults in the memory that it fills."""
    reads = re.findall(r"\(([\d.]+)\).* Preadv .*\n\(([\d.]+)\).* returned", log)
    assert reads, "CRIU logged no read of pages"
    return sum(float(end) - float(begin) for begin, end in reads)


def evict(images: Path) -> None:
    for path in images.glob("*.img"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def dump(mode: str, size: int, command: list[str], images: Path) -> int:
    """Returns the pid that the images hold."""
    target = subprocess.Popen(
        [sys.executable, "-P", "-c", _TARGET, str(size)],
        env=preload.environment({}) if mode == "fast" else None,
        cwd=images.parent,
        start_new_session=True,
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL),
    )
    try:
        verify(images.parent)
        seconds, log = criu(command, images, "dump", "-t", str(target.pid))
    finally:
        target.kill()
        target.wait()
    times = Times(seconds, gpu_seconds(log, "Checkpointing CUDA"), writing_seconds(log))
    stored = text.size(sum(path.stat().st_size for path in images.glob("*.img")))
    print(f"{mode:5} dump             {times} ({stored} of images)")
    return target.pid


def restore(pid: int, command: list[str], images: Path) -> tuple[Times, str]:
    """The times, and how much was accelerated."""
    seconds, log = criu(command, images, "restore", "--restore-detached")
    try:
        os.kill(pid, signal.SIGUSR1)
        verify(images.parent)
        shim = control.ask_shim(pid)
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    fast = [text.size(o.accelerated_bytes) for o in shim.outcomes.values()] if shim else []
    times = Times(seconds, gpu_seconds(log, "resuming devices"), reading_seconds(log))
    return times, ", ".join(fast) or "nothing"


def measure(mode: str, size: int, command: list[str], images: Path) -> None:
    images.mkdir()
    pid = dump(mode, size, command, images)
    runs: dict[str, list[Times]] = {"disk": [], "cache": []}
    for source in list(runs) * ROUNDS:
        if source == "disk":
            evict(images)
        times, fast = restore(pid, command, images)
        runs[source].append(times)
        print(f"{mode:5} restore, {source:7} {times} (verified; accelerated out and in: {fast})")
    for source, listed in runs.items():
        print(f"{mode:5} median, {source:8} {statistics.median_low(listed)}")
    shutil.rmtree(images)


def main(size: str, *command: str) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # each restore needs the pid free
    with tempfile.TemporaryDirectory(dir=".") as name:
        folder = Path(name).resolve()
        (folder / "cuda-checkpoint").symlink_to(shutil.which("ckptscope-cuda-checkpoint"))
        os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
        for mode in ("fast", "stock"):
            measure(mode, text.parse_size(size), list(command) or ["criu"], folder / mode)


if __name__ == "__main__":
    main(*sys.argv[1:])
