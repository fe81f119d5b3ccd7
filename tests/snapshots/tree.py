"""A launcher without CUDA, and two CUDA workers, tied to the world in the ways that servers are.

It answers each line of its stdin on its stdout, with what its workers and its shared memory say.
"""

import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

target = [sys.executable, Path(__file__).parents[1] / "support" / "target.py", "4"]
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
workers = [subprocess.Popen(target, **pipes) for _ in range(2)]
semaphore = multiprocessing.get_context("fork").Semaphore(0)
# The real libcuda listens under such a name, also while it is checkpointed.
(listener := socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)).bind(
    f"\0cuda-uvmfd-{os.stat('/proc/self/ns/pid').st_ino}-{os.getpid()}\0"
)
listener.listen()
with open(sys.argv[1], "a") as journal, open(sys.argv[2]) as settings:
    print(*(worker.stdout.readline().strip() for worker in workers), flush=True)
    for _ in sys.stdin:
        semaphore.release()
        for worker in workers:
            print("check()", file=worker.stdin)
        wrong = sum(int(worker.stdout.readline()) for worker in workers)
        print("asked", file=journal, flush=True)
        print(f"{wrong} wrong, line {semaphore.get_value()}", flush=True)
