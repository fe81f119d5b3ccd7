"""What the tests of the state machine share."""

import json
import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from ckptscope import Process
from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.protocol import CONNECT, Action, Op
from ckptscope.checkpoint.transition.steps import observe
from support.standin import DATA, ROOT, TARGET, Target, World, plain_environment

_BESIDE_PYTHON = str(Path(sys.executable).parent)
UTILITY = shutil.which(
    "ckptscope-cuda-checkpoint", path=os.pathsep.join((_BESIDE_PYTHON, *os.get_exec_path()))
)
CASES = [json.loads(line) for line in (DATA / "utility.jsonl").read_text().splitlines()]
GPU0 = "GPU-00112233-4455-6677-8899-aabbccddeeff"
GPU1 = "GPU-00112233-4455-6677-8899-aabbccddeefe"


def states(*targets):
    return [Process(target.pid).state() for target in targets]


def pids(targets):
    return [word for target in targets for word in ("--pid", target.pid)]


def actions(world, target):
    """The names of the actions that reached the stand-in driver in that target."""
    words = (struct.unpack_from("<II", message) for message in world.commands(target.pid))
    return [Action(action).name.lower() for op, action in words if op == Op.ACTION]


def start_several(world, count, mib=4):
    return [Target(popen) for popen in [world.popen([*TARGET, mib]) for _ in range(count)]]


def leave_after_connecting(pid):
    """What a client does that is killed before it reads its first reply."""
    fd = os.open(f"/proc/{pid}/fd/{service.service_thread(pid).write_fd}", os.O_WRONLY)
    os.write(fd, CONNECT)
    os.close(fd)


class RealGpu(World):
    """The same helpers, on the real driver."""

    def __init__(self):
        self.started = []
        self.env = plain_environment()

    def tenant(self, *arguments, under=(sys.executable, "-m", "ckptscope", "run", "--")):
        program = ROOT / "tests" / "gpu" / "tenant.py"
        return Target(self.popen([*under, sys.executable, program, *arguments]))


def settled_states(*targets):
    """Wait until no client or guardian has the targets any more, and return their states."""
    with holding([target.pid for target in targets], timeout_s=60):
        return [observe(Client(target.pid)) for target in targets]


def ps(world, targets, *options):
    """Run `ps` on the targets alone. Other tests' processes must not get its queries."""
    code = f"""
import sys
from ckptscope.checkpoint.host import procfs
from ckptscope.cli._main import main
numbered, ours = procfs.numbered, {[target.pid for target in targets]}
procfs.numbered = lambda at: [n for n in numbered(at) if at != "/proc" or n in ours]
sys.exit(main(["ps", *{options}]))
"""
    return world.run([sys.executable, "-c", code], check=True).stdout


def _can_unshare():
    command = ["unshare", "--mount", "true"]
    return shutil.which("unshare") and not subprocess.run(command, capture_output=True).returncode


needs_namespaces = pytest.mark.skipif(not _can_unshare(), reason="cannot make a mount namespace")
