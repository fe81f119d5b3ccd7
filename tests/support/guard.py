"""Drive a process as a client that knows nothing of ckptscope, and read its guard."""

import os
import sys

from ckptscope.checkpoint.driver.devicemap import uuid_bytes
from ckptscope.checkpoint.driver.pipe import Connection
from ckptscope.checkpoint.driver.protocol import Action, Op, command, state_name
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel
from support.standin import Target

_C_API = """
import ctypes, os, sys
cuda = ctypes.CDLL("libcuda.so.1")
print(os.getpid(), flush=True)
for line in sys.stdin:
    name, pid = line.split()
    call = lambda: getattr(cuda, "cuCheckpointProcess" + name)(int(pid), bytes(64))
    if (result := call()) == 3 and cuda.cuInit(0) == 0:  # it meant that we are not initialised
        result = call()
    print(result, flush=True)
"""


def c_api(world):
    """Return a function that calls cuCheckpointProcessNAME on a target, for each name."""
    client = Target(world.popen([sys.executable, "-c", _C_API]))
    return lambda target, *names: [int(client.ask(f"{name} {target.pid}")) for name in names]


def send(target, op, action=0, moves=()):
    """Send one bare command, and return the result and the state."""
    pairs = [(uuid_bytes(old), uuid_bytes(new)) for old, new in moves]
    with Connection(target.pid) as connection:
        result, state, _ = connection.ask(command(op, action, pairs=pairs))
    return result, state_name(state)


def toggle(target):
    return send(target, Op.TOGGLE)


def restore(target, *moves):
    return send(target, Op.ACTION, Action.RESTORE, moves)


def guard_of(target, *orders):
    return channel.ask(target.pid, *orders).guard


def refusal(target, *orders):
    """Return why the shim did not carry out the orders, or None if it did."""
    try:
        channel.ask(target.pid, *orders)
    except channel.OrderFailed as failure:
        return failure.why
    return None


def open_devices(target):
    links = procfs.descriptors(target.pid).values()
    return [link for link in links if os.path.basename(link).startswith("nvidia")]
