"""Any order of commands, orders, faults and allocations leaves the data whole."""

import os
import random

import pytest

from ckptscope.checkpoint.driver.protocol import Op
from support.direct import Program
from support.guard import send, toggle
from support.standin import MIB

STEPS = int(os.environ.get("CKPTSCOPE_TEST_STEPS", "120"))
KINDS = ("random", "zeros", "bf16", "fp16", "deceptive")
PLENTY = 1 << 36
# What may come next, by the driver's state. The likelier ones stand several times.
MOVES = {
    "running": ["lock"] * 3
    + ["change"] * 4
    + ["toggle", "copy", "drop", "setting", "fork"]
    + ["copy a part"],
    "locked": ["park", "checkpoint", "unlock"] * 2
    + ["restore", "toggle", "copy", "drop", "store"]
    + ["park a part"] * 4,
    "checkpointed": ["restore"] * 3 + ["toggle", "unlock", "drop", "store", "setting", "fork"],
}


def change(program, rng):
    blocks, kind = program("[*blocks]"), rng.choice(KINDS)
    choices = [f"allocate({rng.choice((2, 4, 6, 10))}, {kind!r})", f"create(2, {kind!r})"]
    if blocks:
        address = rng.choice(blocks)
        mapped = program(f"{address} in handles")
        end = f"len(unmap({address})), release(handles.pop({address}))"
        choices = choices * (len(blocks) < 4) + [
            f"fill({address}, {kind!r})",
            f"flip({address}, {rng.randrange(16 * MIB)})",
            end if mapped else f"free({address})",
            *[f"remap({address}), handles.pop({address})"] * mapped,
        ]
    program(rng.choice(choices))


def make(move, program, rng, store):
    if move == "change":
        change(program, rng)
    elif move == "fork":
        assert program("in_child(lambda: 0)") == 0
    elif move == "toggle":
        toggle(program)
    elif move == "setting":
        name = rng.choice(("KEEP", "KEEP", "PACK", "THREADS"))
        program.order(**{f"CKPTSCOPE_{name}": rng.randrange(2)})
    elif order := {"park a part": "PARK_PART", "copy a part": "COPY_PART_AHEAD"}.get(move):
        program.refusal(**{order: rng.randrange(16 * MIB)})
    elif move == "store":
        program.order(STORE_CHOOSE=store, STORE_FINISH=1)
    elif order := {"park": {"PARK": 1}, "copy": {"COPY_AHEAD": 1}, "drop": {"PREPARE": 0}}.get(
        move
    ):
        program.refusal(**order)
    else:
        program.act(move)


@pytest.mark.parametrize("seed", range(2))
def test_the_data_survives(world, disk, seed):
    rng, program, history = random.Random(seed), Program(world, keep=1), []
    program("allocate(4, 'bf16'), create(2)")
    state, returns = "running", 0
    for _ in range(STEPS):
        move, was = rng.choice(MOVES[state]), state
        trouble = rng.choice(["none"] * 6 + ["full", "call", "call", "driver", "bit"])
        history.append((state, move, trouble))
        if move != "change":
            world.set("free", rng.randrange(8) * MIB if trouble == "full" else PLENTY)
            world.set("fail-nth", rng.randrange(1, 60) if trouble == "call" else 0)
            world.faults(
                {
                    "driver": "fail-checkpoint fail-restore fail-unlock",
                    "bit": "flip-on-the-way",
                }.get(trouble, "")
            )
        make(move, program, rng, disk / "store")
        world.set("free", PLENTY), world.set("fail-nth", 0), world.faults()
        state = send(program, Op.GET_STATE)[1]
        if state == "running":
            returns += was != "running"
            assert not program.order().away and program.intact(), history[-20:]
        elif trouble == "none" and (was, move) in (
            ("checkpointed", "restore"),
            ("locked", "unlock"),
        ):
            assert state != was and not program.order().away, history[-20:]
    program.do(*{"checkpointed": ["restore", "unlock"], "locked": ["unlock"], "running": []}[state])
    assert program.intact() and returns > STEPS // 40
    assert program("cuda.standin_leftovers()") == 0
    assert program.order(PREPARE=0).host_bytes == 0
