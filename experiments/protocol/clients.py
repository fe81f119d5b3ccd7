"""NVIDIA's two clients of the service pipe. Each says whether a step succeeded."""

import shutil
import subprocess
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from ckptscope.checkpoint.driver import c_api
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.errors import Error
from ckptscope.experiments.protocol.steps import Probe

PATIENCE_S = 60.0
Client = Callable[[int, Probe], bool]


def through_api(pid: int, step: Probe) -> bool:
    deadline = time.monotonic() + PATIENCE_S

    def give_up() -> bool:
        return time.monotonic() > deadline

    if step["verb"] == "state":
        return c_api.state(pid, give_up)[0] == 0
    pairs = {bytes.fromhex(old): bytes.fromhex(new) for old, new in step["pairs"]}
    return c_api.act(pid, Action[step["verb"].upper()], step["timeout_ms"], pairs, give_up)[0] == 0


def _arguments(step: Probe) -> list[str]:
    verb = step["verb"]
    words = {"state": ["--get-state"], "toggle": ["--toggle"]}.get(verb, ["--action", verb])
    if step["timeout_ms"]:
        words += ["--timeout", str(step["timeout_ms"])]
    if step["pairs"]:
        pairs = ("=".join(f"GPU-{uuid.UUID(side)}" for side in pair) for pair in step["pairs"])
        words += ["--device-map", ",".join(pairs)]
    return words


def through_utility(name: str) -> Client:
    if not (path := shutil.which(name)):
        raise Error(f"Cannot run {name}. Check its name and permissions, or leave --utility out.")
    if b"from ckptscope" in Path(path).read_bytes() or "ckptscope" in Path(path).resolve().name:
        raise Error(
            f"{path} is ckptscope's own client, which can show only what we know already. "
            "Name NVIDIA's, or leave --utility out."
        )

    def client(pid: int, step: Probe) -> bool:
        command = [path, *_arguments(step), "--pid", str(pid)]
        try:
            return subprocess.run(command, capture_output=True, timeout=PATIENCE_S).returncode == 0
        except subprocess.TimeoutExpired:
            raise Error(f"{path} hung in a {step['verb']}. Try without --utility.") from None

    return client
