"""What the direct path moves, skips and packs."""

import os
import random

import pytest

from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel
from support.direct import PATTERN, Program
from support.guard import toggle
from support.standin import MIB


@pytest.mark.parametrize("threads", [1, 0], ids=["in place", "all threads"])
def test_zeros_are_skipped_and_floats_are_packed(card, threads):
    program = Program(card, threads=threads)
    program("allocate(5.5), allocate(8, 'zeros'), allocate(8, 'bf16'), create(4), allocate(0.3)")
    out, back = program.cycle()
    assert out.total_bytes == back.total_bytes == 26 * MIB
    assert out.zero_bytes == back.zero_bytes == 8 * MIB
    assert out.packed_bytes == back.packed_bytes == 8 * MIB
    assert out.moved_bytes == back.moved_bytes
    assert 0.68 < (out.moved_bytes - 10 * MIB) / (8 * MIB) < 0.72
    assert program.settled().host_bytes == 0


@pytest.mark.parametrize(
    ("kind", "least", "most"), [("fp16", 0.87, 0.91), ("deceptive", 0.99, 1), ("random", 1, 1)]
)
def test_packing_is_used_only_where_it_pays(card, kind, least, most):
    program = Program(card)
    program(f"allocate(4, {kind!r})")
    out, _ = program.cycle(park=True)
    assert least <= out.moved_bytes / (4 * MIB) <= most


def test_packing_can_be_switched_off(world):
    program = Program(world, pack=0)
    program("allocate(4, 'bf16')")
    assert program.cycle()[0].moved_bytes == 4 * MIB


def test_more_chunks_than_the_ring_has_slots(card):
    program = Program(card)
    program("allocate(50), allocate(46, 'bf16')")
    assert program.cycle(park=True)[1].total_bytes == 96 * MIB


def test_a_kept_copy_spares_all_but_what_changed(card):
    program = Program(card, keep=1)
    weights, cache = program("allocate(8, 'bf16'), allocate(4, 'zeros')")
    program.cycle()
    assert program.cycle()[0].moved_bytes == 0
    program(f"fill({cache}, 'random')")
    out, back = program.cycle()
    assert (out.unchanged_bytes, out.moved_bytes) == (8 * MIB, 4 * MIB)
    assert back.moved_bytes == pytest.approx(program.order().host_bytes, rel=0.01)
    program(f"free({weights}), fill({cache}, 'zeros')")
    program.cycle()
    assert program.order().host_bytes == 0


def test_one_flipped_bit_anywhere_is_seen_as_a_change(card):
    program, rng, bits = Program(card, keep=1), random.Random(7), 16 * MIB
    data, zeros = program("allocate(32), allocate(2, 'zeros')")
    program.cycle(park=True)
    edges = [0, 31, 32, 127, 128, 8 * 4096 - 1, 8 * 32768, bits - 1]
    for first in (edges, *([] for _ in range(3))):
        chosen = first + [rng.randrange(bits) for _ in range(16 - len(first))]
        program(f"[flip({data}, i * {bits} + bit) for i, bit in enumerate({chosen})]")
        program(f"flip({zeros}, {chosen[-1]})")
        out, _ = program.cycle(park=True)
        assert out.unchanged_bytes == out.zero_bytes == 0


def test_a_toggle_takes_this_path(card):
    program = Program(card)
    program("allocate(8)")
    assert toggle(program) == (0, "checkpointed")
    assert list(program.order().away.values()) == [8 * MIB]
    assert toggle(program) == (0, "running")
    assert program.intact() and not program.order().away


def test_copying_ahead_leaves_only_later_changes(card):
    program = Program(card)
    _, cache = program("allocate(8, 'bf16'), allocate(4)")
    ahead = program.order(COPY_AHEAD=1)
    assert ahead.outcomes["prepare"].packed_bytes == 8 * MIB
    program(f"flip({cache}, 5)")
    out, _ = program.cycle()
    assert (out.unchanged_bytes, out.moved_bytes) == (10 * MIB, 2 * MIB)
    assert program.order(COPY_AHEAD=1).host_bytes and not program.order(PREPARE=0).host_bytes


def test_an_edit_reaches_the_gpu_after_the_check(card):
    program = Program(card, keep=1)
    address = program("allocate(4, 'bf16')")
    assert program.refusal(PATCH=f"{address}:00")
    program.do("lock", "checkpoint")
    assert not program.refusal(PATCH=f"{address + 5}:c0ffee")
    for wrong in (f"{address + 4 * MIB - 1}:0000", f"{address}:0", f"{address}:zz", "x"):
        assert program.refusal(PATCH=wrong)
    program.do("restore", "unlock")
    assert program(f"read({address + 5}, 3)") == b"\xc0\xff\xee"
    program(f"write({address + 5}, blocks[{address}][5:8])")
    program.cycle()


def footprint(pid):
    folders = (len(os.listdir(f"/proc/{pid}/{name}")) for name in ("fd", "task"))
    return *folders, len(procfs.mappings(pid)), procfs.memory_bytes(pid, "RssAnon")


def soak(program, cycles, whole_share):
    """Cycles in every mode while threads allocate, free and launch."""
    rng = random.Random(3)
    addresses = program("allocate(4, 'bf16'), allocate(2.5), create(2), allocate(2, 'zeros')")
    sizes, moved = [], 0
    for count in (cycles // 10, cycles - cycles // 10):
        program(f"(churn := Churn({PATTERN!r})) and None")
        for _ in range(count):
            park = rng.random() >= whole_share
            settings = {
                "KEEP": rng.randrange(2),
                "PACK": rng.randrange(2),
                "THREADS": rng.choice([0, 1, 2]),
            }
            settings["DIRECT"] = int(park or rng.random() < 0.8)
            program.order(**{f"CKPTSCOPE_{name}": value for name, value in settings.items()})
            if rng.random() < 0.2:
                program.refusal(COPY_AHEAD=1)  # some of the modes make no copy
            if rng.random() < 0.2:
                program(
                    f"fill({rng.choice(addresses)}, {rng.choice(['zeros', 'random', 'bf16'])!r})"
                )
            program(f"flip({rng.choice(addresses)}, {rng.randrange(16 * MIB)})")
            if park or rng.random() < 0.5:
                program.cycle(park)
            else:
                assert [toggle(program)[0] for _ in range(2)] == [0, 0] and program.intact()
            moved += program.order().outcomes["checkpoint"].moved_bytes
        failures, rounds = program("churn.stop()")
        assert not failures and rounds > 3
        program.order(PREPARE=0)
        program.settled()
        sizes.append(footprint(program.pid))
    print(
        f"{cycles} cycles, {moved >> 20} MiB moved; descriptors, threads, mappings, bytes: {sizes}"
    )
    (descriptors, threads, mappings, memory), later = sizes
    assert later[0] <= descriptors + 2 and later[1] == threads  # a client's pipes may linger
    assert later[2] <= mappings + 16 and later[3] <= memory + 48 * MIB


def test_cycles_in_every_mode_while_threads_allocate(world):
    soak(Program(world), int(os.environ.get("SOAK_CYCLES", 40)), whole_share=0.5)


@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("card", ["gpu"], indirect=True)
def test_a_thousand_cycles_on_the_gpu(card):
    soak(Program(card), 1000, whole_share=0.08)


def test_the_driver_is_left_little(world):
    program = Program(world)
    program("allocate(32)")
    program.do("lock", "checkpoint")
    assert channel.ask(program.pid).staging_bytes < 6 * MIB
