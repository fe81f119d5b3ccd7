"""The shim's guard on the real driver. These fill the card: run them alone."""

import statistics

import pytest

from ckptscope.checkpoint.host import nvml
from ckptscope.checkpoint.shim import orders
from ckptscope.checkpoint.shim.status import GUARD_REFUSED
from support.guard import c_api, guard_of, open_devices, toggle
from support.standin import MIB

pytestmark = pytest.mark.gpu
REFUSED = GUARD_REFUSED


def test_the_guard_sees_what_nvml_sees(gpu):
    target = gpu.tenant(1024)
    guard, card = guard_of(target, orders.SURVEY_GPUS), nvml.gpus()[0]
    print(f"\n{guard}\nNVML: {card.uuid}, {card.used_by}, {card.free_bytes} free")
    assert guard.why_not is None
    held, free = guard.survey[card.uuid]
    assert abs(free - card.free_bytes) <= 8 * MIB
    assert abs(held - card.used_by.get(target.pid, 1550 * MIB)) <= 32 * MIB

    costs = {"checkpointed": [], "running": []}
    for _ in range(6):
        result, state = toggle(target)
        guard = guard_of(target)
        costs[state].append(guard.duration_ns / 1e6)
        assert (result, guard.why_not) == (0, None)
        assert state == "running" or (guard.needs and not open_devices(target))
    for state, took in costs.items():
        print(f"the guard's cost, until {state}: {statistics.median(took):.2f} ms, of {took}")
    assert guard.verdict == "admitted" and target.intact()


def test_a_restore_by_the_c_api_onto_a_full_card_is_refused_and_works_later(gpu):
    target, hog, call = gpu.tenant(1024), gpu.tenant(2), c_api(gpu)
    assert call(target, "Lock", "Checkpoint") == [0, 0]
    print(f"\ncheckpointed: {guard_of(target)}")
    hog.ask("fill_card()")
    results = call(target, "Restore", "Restore")
    print(f"on a full card: {results}, {guard_of(target)}")
    assert results == [REFUSED, REFUSED] and not open_devices(target)
    assert toggle(target) == (REFUSED, "checkpointed")

    # Room comes back 2 MiB at a time, so the first restore to be admitted has the least possible.
    needed = guard_of(target).shortfall.needed_bytes
    hog.ask(f"release(), fill_card({needed // MIB + 32})")
    hog.ask("taken.extend(cuda.allocate(2 << 20) for _ in range(32))")
    for _ in range(32):
        free = nvml.gpus()[0].free_bytes
        if (results := call(target, "Restore")) != [REFUSED]:
            break
        hog.ask("cuda.call('cuMemFree_v2', u64(taken.pop()))")
    print(
        f"needing {needed / MIB:.1f} MiB, with {free / MIB:.1f} free: {results}, leaving "
        f"{nvml.gpus()[0].free_bytes / MIB:.1f}; {guard_of(target)}"
    )
    hog.ask("release()")
    assert results + call(target, "Unlock") == [0, 0] and target.intact()
    assert guard_of(target).refusals > 3


def test_a_forced_restore_without_room_shows_as_ruin(gpu):
    target, hog, call = gpu.tenant(1024), gpu.tenant(2), c_api(gpu)
    assert call(target, "Lock", "Checkpoint") == [0, 0]
    hog.ask("fill_card(256)")
    guard_of(target, orders.FORCE_RESTORE)
    results = call(target, "Restore", "Restore")
    print(f"\nforced: {results}, {guard_of(target)}")
    assert results == [2, 304] and guard_of(target).ruined
