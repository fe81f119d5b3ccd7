"""Drive recorded commands again, recording them, and always end with a running process."""

from collections.abc import Sequence
from pathlib import Path

from ckptscope.analysis.replay import Command
from ckptscope.checkpoint.driver.devicemap import uuid_bytes
from ckptscope.checkpoint.driver.results import not_running
from ckptscope.checkpoint.errors import NoProcess
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.process import Process, undo_our_lock
from ckptscope.experiments.measure.cycle import ceilings_if_possible
from ckptscope.experiments.measure.driving import MEMORY_PATIENCE_S, Plan, Progress
from ckptscope.interrupts import Deferred
from ckptscope.tracer import recording


def _usable(device_map: dict[str, str], progress: Progress) -> dict[str, str]:
    named = {uuid_bytes(uuid) for pair in device_map.items() for uuid in pair}
    if not named or named <= {uuid_bytes(gpu.uuid) for gpu in nvml.gpus() if gpu.uuid}:
        return device_map
    progress("The recorded device map names GPUs that are not here, so it is left out.")
    return {}


def _drive(process: Process, commands: Sequence[Command], progress: Progress) -> None:
    message = f"Interrupted. Bringing process {process.pid} back to running first."
    ours = False  # a lock that somebody else holds is not ours to undo
    with Deferred(lambda: progress(message)) as interrupt:
        try:
            for command in commands:
                if command.name == "restore":
                    process.restore(_usable(command.device_map, progress), wait=MEMORY_PATIENCE_S)
                elif interrupt.pending:
                    break
                elif command.name == "lock":
                    process.lock(command.timeout_ms or Plan.lock_timeout_ms)
                elif command.name == "checkpoint":
                    process.checkpoint()
                else:
                    process.unlock()
                ours = command.name != "unlock"
        except NoProcess:
            ours = False  # nothing is left to bring back, and asking would hide how it ended
            raise
        finally:
            if ours and process.state() == "checkpointed" and command.device_map:
                process.restore(wait=MEMORY_PATIENCE_S)  # the map may be what was refused
            if ours and process.state() == "locked":
                undo_our_lock(process)


def replay(commands: Sequence[Command], pid: int, output: Path, progress: Progress) -> None:
    process = Process(pid)
    if (state := process.state()) != "running":
        raise not_running(process.pid, "replay on", state)
    with recording.of_processes([process.pid], output) as recorded:
        recorded.meta |= ceilings_if_possible(progress)
        progress(f"Replaying {len(commands)} commands")
        _drive(process, commands, progress)
