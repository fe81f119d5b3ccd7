"""Run a notebook's experiments on the GPU, or play back a real run where there is none.

CKPTSCOPE_LAB=bundled plays back even beside a GPU. CKPTSCOPE_LAB=FOLDER runs live and keeps the
data there, from where `bundle.py` takes it.
"""

import atexit
import json
import os
import select
import shlex
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from ckptscope.checkpoint.host import nvml

HERE = Path(__file__).resolve().parent
VERSION = 1
CKPTSCOPE = [sys.executable, "-m", "ckptscope"]


class Lab:
    def __init__(self, name):
        choice = os.environ.get("CKPTSCOPE_LAB")
        gpus = [] if choice == "bundled" else nvml.gpus()
        self.live = bool(gpus)
        self._asked = Counter()
        if self.live:
            self._scratch = tempfile.TemporaryDirectory(prefix="ckptscope-")
            self.folder = Path(choice or self._scratch.name, name).resolve()
            self.folder.mkdir(parents=True, exist_ok=True)
            machine = f"{gpus[0].name}, driver {nvml.driver_version()}"
            self._log = {"version": VERSION, "machine": machine, "results": {}}
        else:
            self.folder = HERE / "data" / name
            self._log = json.loads((self.folder / "log.json").read_text())
        how = "Running live" if self.live else "Playing back a real run"
        print(f"{how} on {self._log['machine']}.", *self._log.get("notes", []), sep="\n")

    def measure(self, label, experiment):
        """What `experiment()` returns, now or in the bundled run. It must be plain JSON."""
        results = self._log["results"]
        if self.live:
            results.setdefault(label, []).append(result := experiment())
            (self.folder / "log.json").write_text(json.dumps(self._log))
            return result
        if label not in results:
            raise LookupError(f"The bundled run has no `{label}`. That takes a GPU.")
        self._asked[label] += 1
        return results[label][(self._asked[label] - 1) % len(results[label])]

    def _output(self, command):
        def run():
            words = [*CKPTSCOPE, *shlex.split(command)]
            done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stderr)
            return done.stdout

        return self.measure(f"ckptscope {command}", run)

    def show(self, command):
        """Run a ckptscope command, and print it and its output."""
        print(f"$ ckptscope {command}\n{self._output(command)}", end="")

    def data(self, command):
        """Run a ckptscope command for its JSON."""
        return json.loads(self._output(f"{command} --json"))


class GpuCounter:
    """`counter.py`. With the shim, which `ckptscope run` adds, it can be recorded."""

    def __init__(self, lab, shim=True):
        self._lab = lab
        if lab.live:
            command = [*CKPTSCOPE, "run", "--"] * shim + [sys.executable, str(HERE / "counter.py")]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._child = subprocess.Popen(command, cwd=lab.folder, bufsize=0, **pipes)
            atexit.register(self.stop)
        self.pid = lab.measure("the counter's pid", lambda: int(self.answer()))

    def send(self, line=""):
        self._child.stdin.write(f"{line}\n".encode())

    def answer(self, seconds=60):
        """None if it has not answered by then."""
        if select.select([self._child.stdout], [], [], seconds)[0]:
            return self._child.stdout.readline().decode().strip()
        return None

    def ask(self, line=""):
        return self._lab.measure(f"counter: {line}", lambda: self.send(line) or self.answer())

    def stop(self):
        if self._lab.live:
            self._child.kill()
            self._child.wait()
