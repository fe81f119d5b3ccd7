"""Unlock a process that cannot answer now: its lock is still pending, or it is stopped.

The driver cannot cancel a lock, and serves one command at a time. So a small process queues an
unlock behind it, and ends when that is answered or the target is gone.
"""

import math
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.errors import DriverError, NoProcess, NotCuda, Unreachable


def unlock_later(client: Client) -> None:
    arguments = (client.pid, client.started, client.backend)
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,  # CRIU reads ours until every writer is gone
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    threading.Thread(target=child.wait, daemon=True).start()


def _unlock(pid: str, started: str, backend: str) -> None:
    with suppress(NoProcess, NotCuda, DriverError):
        client = Client(int(pid), backend)
        client.started, client.patience_s = int(started), math.inf
        while True:
            try:
                return client.act(Action.UNLOCK)
            except (NoProcess, NotCuda):
                raise
            except Unreachable:  # stopped or frozen, for now
                time.sleep(1)


if __name__ == "__main__":
    _unlock(*sys.argv[1:])
