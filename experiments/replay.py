"""Drive recorded commands again, recording them, and always end with a running process."""

from collections.abc import Sequence
from pathlib import Path

from ckptscope.analysis.replay import Command
from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.driver import devicemap
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.results import not_running
from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.transition.runner import Transition
from ckptscope.checkpoint.transition.steps import observe
from ckptscope.experiments.measure.cycle import ceilings_if_possible
from ckptscope.experiments.measure.driving import Narration, Narrator, restore_patiently, round_trip
from ckptscope.experiments.measure.plan import CyclePlan
from ckptscope.tracer import recording


def _usable(device_map: dict[str, str], narrate: Narrator) -> dict[bytes, bytes]:
    pairs = devicemap.parse(device_map)
    named = {*pairs, *pairs.values()}
    if not named or named <= {devicemap.uuid_bytes(gpu.uuid) for gpu in nvml.gpus() if gpu.uuid}:
        return pairs
    narrate("The recorded device map names GPUs that are not here, so it is left out.")
    return {}


def _drive(run: Transition, commands: Sequence[Command], narrate: Narrator) -> None:
    for command in commands:
        run.check_cancelled()
        if command.name == "lock":
            run.lock(run.members, command.timeout_ms or CyclePlan.lock_timeout_ms)
        elif command.name == "checkpoint":
            run.checkpoint(run.members)
        elif command.name == "restore":
            restore_patiently(run, narrate, _usable(command.device_map, narrate))
        else:
            run.unlock(run.members)


def replay(commands: Sequence[Command], pid: int, output: Path, narrate: Narrator) -> None:
    client, observer = Client(pid), Narration(narrate)
    with holding([client.pid]):
        if (state := observe(client)) != "running":
            raise not_running(client.pid, "replay on", state)
        with recording.of_processes([client.pid], output) as recorded:
            recorded.meta |= ceilings_if_possible(narrate)
            narrate(f"Replaying {len(commands)} commands")
            with round_trip([client], "replay", "replay on", observer) as run:
                _drive(run, commands, narrate)
