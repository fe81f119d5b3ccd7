"""A process tree whose CUDA processes come and go."""

import os
import signal

from ckptscope.checkpoint.driver.client import Client
from support.standin import TARGET, wait_for


class Launcher:
    """A shell that starts a worker for each line that it reads."""

    def __init__(self, world, workers):
        script = 'while read line; do (sleep 999 | "$@"; true) & done'
        self.popen = world.popen(["sh", "-c", script, "sh", *TARGET, 4])
        self.pid, self.workers = self.popen.pid, []
        for _ in range(workers):
            self.add()

    def add(self):
        print(file=self.popen.stdin, flush=True)
        self.workers.append(int(self.popen.stdout.readline()))

    def kill(self):
        client = Client(pid := self.workers.pop(0))
        os.kill(pid, signal.SIGKILL)
        wait_for(client.has_exited)
        return pid
