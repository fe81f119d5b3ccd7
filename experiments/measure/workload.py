"""The built-in workload: GPU memory whose every word can be checked."""

import json
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from ckptscope.checkpoint.host.child import describe_end
from ckptscope.errors import Error
from ckptscope.experiments.measure.cuda import NoGpu
from ckptscope.text import MIB
from ckptscope.tracer.capture.meta import Ceilings

CEILING_BYTES = 256 * MIB  # far beyond any cache, and a thousand times a copy's fixed cost


class Workload:
    """Runs `worker.py` in a session of its own, out of the reach of Ctrl-C."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "ckptscope.experiments.measure.worker"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.pid = self._child.pid
        self._seed, self._zero_share = 1, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._child.kill()  # it holds nothing of value, and if it is locked it cannot exit
        with suppress(BrokenPipeError), self._child:
            pass

    def ask(self, method: str, *arguments: object) -> Any:
        assert self._child.stdin and self._child.stdout
        with suppress(BrokenPipeError):
            print(json.dumps([method, *arguments]), file=self._child.stdin, flush=True)
        if not (line := self._child.stdout.readline()):
            raise Error(f"The built-in workload {describe_end(self._child.wait())}. See `dmesg`.")
        answer = json.loads(line)
        if "error" in answer:
            raise (NoGpu if answer["no_gpu"] else Error)(answer["error"])
        return answer["value"]

    def resize(self, length: int) -> None:
        self.ask("resize", length)

    def refill(self, zero_share: float = 0.0) -> None:
        """Data that it has never held, so that a stale image cannot pass."""
        self._seed, self._zero_share = self._seed + 1, zero_share
        self.ask("fill", self._seed, zero_share)

    def wrong_words(self) -> int:
        return int(self.ask("check", self._seed, self._zero_share))


def measure_ceilings(length: int = CEILING_BYTES) -> Ceilings:
    with Workload() as workload:
        ceilings: Ceilings = workload.ask("ceilings", length)
    return ceilings
