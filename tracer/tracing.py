"""Record a program from its start, or running processes for a while, into a capture."""

import os
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ckptscope.checkpoint.errors import Cancelled
from ckptscope.checkpoint.host.child import describe_end
from ckptscope.checkpoint.shim import attach, launching, preload
from ckptscope.tracer import recording
from ckptscope.tracer.capture.reader import CaptureFile

_POLL_S = 0.05
_GRACE_S = 10.0


@dataclass
class Trace:
    """What a recording gave. `ckptscope.open(trace.path)` reads it.

    Attributes:
        path: The capture.
        calls: How many calls were recorded.
        seconds: How long the recording lasted.
        returncode: The program's, as `subprocess` gives it. None for a running process.
        written: False if the program failed without a call, so that an older capture was kept.
        warnings: What is missing from the capture, or approximate in it.
    """

    path: Path
    calls: int = 0
    seconds: float = 0.0
    returncode: int | None = None
    written: bool = False
    warnings: list[str] = field(default_factory=list)

    def _complete(self, recorded: recording.Recording) -> "Trace":
        self.calls, self.written = recorded.calls, recorded.written
        self.seconds = (time.monotonic_ns() - recorded.since_ns) / 1e9
        if self.written and not recorded.is_stream:
            self.warnings = list(CaptureFile(self.path).warnings)
        return self


def program_environment(
    recorded: recording.Recording,
    fast: bool,
    direct: bool,
    stacks: bool,
    base: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Return the environment in which a program is recorded, and accelerated only if asked."""
    switches = {"CKPTSCOPE_FAST": fast or direct, "CKPTSCOPE_STACKS": stacks}
    if direct or not fast:
        switches["CKPTSCOPE_DIRECT"] = direct
    settings = recorded.settings | {name: str(int(on)) for name, on in switches.items()}
    return preload.environment(settings, base=base)


def note_end(recorded: recording.Recording, returncode: int) -> None:
    """Have the capture say how the program ended."""
    recorded.meta |= {"clean": returncode >= 0, "ended": f"the program {describe_end(returncode)}"}
    recorded.program_failed = returncode != 0


def outcome(recorded: recording.Recording, output: Path, returncode: int | None = None) -> Trace:
    """Describe a recording that has ended."""
    return Trace(output, returncode=returncode)._complete(recorded)


def _wait(program: subprocess.Popen[Any], cancel: threading.Event | None) -> int:
    try:
        while cancel and program.poll() is None:
            if cancel.wait(_POLL_S):
                raise Cancelled("The recording was cancelled, and its program was stopped.")
        return program.wait()
    finally:
        program.terminate()
        with suppress(subprocess.TimeoutExpired):
            program.wait(_GRACE_S)
        program.kill()


def trace(
    command: launching.Command,
    output: str | os.PathLike[str],
    *,
    fast: bool = False,
    direct: bool = False,
    stacks: bool = False,
    env: Mapping[str, str] | None = None,
    cancel: threading.Event | None = None,
    **popen: Any,
) -> Trace:
    """Run a program to its end, and record its calls into the driver and those of its children.

    A program that fails raises no error here: its status is in the result.

    Args:
        command: The program and its arguments, as a list.
        output: The capture to write. An existing file is replaced only if it is a capture.
        fast: Accelerate the program's checkpoints too.
        direct: Accelerate them with the direct path.
        stacks: Record the places in libcuda that make each ioctl.
        env: The environment to add the shim's variables to. By default it is ours.
        cancel: Setting this event stops the program, saves the capture and raises `Cancelled`.
        **popen: Further arguments of `subprocess.Popen`, such as `cwd`, or a file for `stdout`.
    """
    words, path = launching.words_of(command), Path(output)
    with recording.for_launch(path, words) as recorded:
        variables = program_environment(recorded, fast, direct, stacks, env)
        with launching.start(words, variables, popen) as program:
            recorded.worth_keeping = recorded.program_failed = True
            returncode = _wait(program, cancel)
        note_end(recorded, returncode)
    return outcome(recorded, path, returncode)


@contextmanager
def tracing(
    pid: int, output: str | os.PathLike[str], *, tree: bool = False, stacks: bool = False
) -> Iterator[Trace]:
    """Record a running process's calls into the driver for the length of a `with` block.

    The block gets a `Trace`, which is filled in when the block ends. The capture is written even
    if the block raises. A process without the shim gets it first, as in `Process.boost`.

    Args:
        pid: The process.
        output: The capture to write. An existing file is replaced only if it is a capture.
        tree: Record every CUDA process at or below `pid`.
        stacks: Record the places in libcuda that make each ioctl.
    """
    result = Trace(Path(output))
    with recording.of_processes(attach.cuda_processes(pid, tree), result.path, stacks) as recorded:
        yield result
    result._complete(recorded)
