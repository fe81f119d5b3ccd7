"""What a snapshot relies on in its machine, and whether another machine has that."""

import os
import re
from collections import Counter
from collections.abc import Mapping

from ckptscope.checkpoint.driver import devicemap
from ckptscope.checkpoint.host import nvml
from ckptscope.store.errors import Mismatch
from ckptscope.store.record import Machine, SavedGpu
from ckptscope.text import printable

# Libraries choose their routines by these when they start. The other flags of an x86 CPU concern
# the kernel, and differ between machines that run the same code.
_X86_INSTRUCTIONS = re.compile(
    r"s?sse.*|pni|avx.*|amx.*|apx|fma.?|f16c|bmi.|abm|adx|v?aes|sha_ni|gfni|v?pclmulqdq|popcnt|cx16"
    r"|movbe|movdir.*|rdrand|rdseed|rdtscp|rtm|xsave(c|opt)?|xop|clflushopt|clwb|fsgsbase"
)


def _cpu_features() -> list[str]:
    with open("/proc/cpuinfo") as lines:  # it is slow to read for every core
        for key, _, value in (line.partition(":") for line in lines):
            if key.strip() == "flags":
                return sorted(filter(_X86_INSTRUCTIONS.fullmatch, value.split()))
            if key.strip() == "Features":
                return sorted(value.split())
    return []


def describe(held: Mapping[str, int]) -> Machine:
    """Describe this machine. `held` has the bytes that the snapshot takes of each GPU, by UUID."""
    with nvml.kept_open():
        gpus = [SavedGpu(gpu.uuid, gpu.name, held.get(gpu.uuid, 0)) for gpu in nvml.gpus()]
        return Machine(os.uname().machine, _cpu_features(), nvml.driver_version() or "", gpus)


def _moves(then: Machine, now: Machine, asked: devicemap.DeviceMap | None) -> dict[str, str]:
    pairs = devicemap.parse(asked).items()
    moves = {devicemap.uuid_text(old): devicemap.uuid_text(new) for old, new in pairs}
    here = {gpu.uuid: gpu.name for gpu in now.gpus}
    used = [gpu for gpu in then.gpus if gpu.held_bytes]
    is_alike = [gpu.name for gpu in then.gpus] == [*here.values()]
    if not moves and is_alike and any(gpu.uuid not in here for gpu in used):
        moves = {old.uuid: new for old, new in zip(then.gpus, here, strict=True)}
    for gpu in used if here else ():
        new = moves.get(gpu.uuid, gpu.uuid)
        if here.get(new) != gpu.name:
            has = ", ".join(f"{name} ({uuid})" for uuid, name in here.items())
            raise Mismatch(
                printable(
                    f"It needs the {gpu.name} {gpu.uuid}, or one of that kind in its place, and "
                    f"this machine has: {has}. Give a device map, or use another machine."
                ),
                options=["device_map"],
            )
    return moves


def check(then: Machine, asked: devicemap.DeviceMap | None) -> dict[str, str]:
    """Raise `Mismatch` unless this machine can stand for that one. Return the device map.

    Without one that was `asked` for, the GPUs of a machine of the same make-up pair up in order.
    """
    now = describe({})
    lacking = sorted({*then.cpu_features} - {*now.cpu_features})
    if then.architecture != now.architecture:
        problem = f"It was saved on {then.architecture}, and this machine is {now.architecture}"
    elif lacking and now.cpu_features:
        problem = f"This CPU lacks {', '.join(lacking)}, which the program may be using"
    elif then.driver and now.driver and then.driver != now.driver:
        problem = f"It was saved under driver {then.driver}, and this machine has {now.driver}"
    else:
        return _moves(then, now, asked)
    raise Mismatch(f"{printable(problem)}. Save a snapshot on this kind of machine.")


def mismatch(then: Machine) -> str | None:
    """Return why this machine cannot stand for that one, whichever of its GPUs were used."""
    models = Counter(gpu.name for gpu in nvml.gpus())
    used = Counter(gpu.name for gpu in then.gpus if gpu.held_bytes)
    try:
        check(then._replace(gpus=[]), None)
    except Mismatch as error:
        return str(error)
    if models and (lacking := [*(used - models)]):
        return printable(f"It needs {used[lacking[0]]} of the GPU {lacking[0]}.")
    return None
