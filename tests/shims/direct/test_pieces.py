"""Parks that free only a part, and memory that the program says is dead."""

import threading
import time

import pytest

from ckptscope import Job, UsageError
from support.direct import Program
from support.standin import MIB


def away(program):
    return sum(program.order().away.values())


def park(program, mib):
    """Return what went out, and what came back."""
    program.do("lock")
    out = program.order(PARK_PART=mib * MIB).outcomes["checkpoint"]
    program.do("unlock")
    assert program.intact()
    return out, program.order().outcomes["restore"]


def test_an_allocation_in_pieces_still_looks_like_one(card):
    program = Program(card)
    address = program("allocate(30)")
    assert program(f"address_range({address + 29 * MIB})") == (address, 30 * MIB)
    assert program(f"cuda.cuMemFree_v2(u64({address + 8 * MIB}))") != 0
    assert program.intact()
    program(f"free({address})")
    assert program.order().tracked_bytes == 0


def test_zeros_go_first_and_then_what_the_host_has(card):
    program = Program(card, keep=1)
    cache, _, _ = program("allocate(16), allocate(16, 'bf16'), allocate(8, 'zeros')")
    out, back = park(program, 8)
    assert (out.total_bytes, out.zero_bytes, back.total_bytes) == (8 * MIB,) * 3
    program.order(COPY_AHEAD=1)
    for _ in range(2):
        program(f"fill({cache}, 'random')")
        out, back = park(program, 20)
        assert (out.total_bytes, out.unchanged_bytes, out.moved_bytes) == (24 * MIB, 16 * MIB, 0)
        assert back.packed_bytes == 16 * MIB


def test_what_keeps_changing_is_soon_left_on_the_gpu(world):
    program = Program(world, keep=1)
    cache, _ = program("allocate(8), allocate(8)")
    moved = []
    for _ in range(4):
        program(f"fill({cache}, 'random')")
        moved.append(park(program, 8)[0].moved_bytes)
    assert moved == [8 * MIB, 8 * MIB, 0, 0]
    assert program("cuda.standin_streams_created()") == 1


def test_the_part_of_a_filled_cache_that_the_host_has_leaves_again(world):
    program = Program(world, keep=1)
    cache = program("allocate(32, 'zeros')")
    program.order(COPY_AHEAD=1)
    program(f"fill({cache}, 'random')")
    assert [park(program, 8)[0].moved_bytes for _ in range(3)] == [8 * MIB, 0, 0]
    assert program.order().host_bytes == 8 * MIB


def test_copying_a_part_ahead_spares_the_park_all_writing(world):
    program = Program(world, keep=1)
    program("allocate(24)")
    Job([program.pid]).copy_ahead("7MiB")
    assert program.order().host_bytes == 8 * MIB and park(program, 7)[0].moved_bytes == 0


@pytest.mark.parametrize("last", ["park", "whole", "store"])
def test_a_job_goes_further_down_step_by_step(card, disk, last):
    program = Program(card)
    program("allocate(24, 'bf16'), create(8)")
    job = Job([program.pid])
    for wanted, expected in (("1MiB", 8), (9 * MIB, 16), ("2MiB", 16)):
        job.suspend(keep_context=True, free=wanted)
        assert (job.state(), away(program)) == ("parked", expected * MIB)
    job.suspend(keep_context=last == "park", store=disk if last == "store" else None)
    assert away(program) == 32 * MIB
    assert (program.order().host_bytes == 0) == (last == "store")
    job.resume()
    assert program.intact() and not away(program)


def test_the_members_of_a_job_give_in_proportion(world):
    programs = [Program(world) for _ in range(3)]
    programs[0]("allocate(32)"), programs[1]("allocate(16)")
    pids = [word for program in programs for word in ("--pid", program.pid)]
    world.ckptscope("suspend", "--keep-context", "--free", "24MiB", *pids)
    assert [away(program) // MIB for program in programs] == [16, 8, 0]
    world.ckptscope("resume", *pids)
    assert all(program.intact() for program in programs)


@pytest.mark.parametrize("how", [{"free": 5}, {"keep_context": True, "free": "lots"}])
def test_a_mistaken_amount_changes_nothing(world, how):
    job = Job([Program(world).pid])
    with pytest.raises(UsageError):
        job.suspend(**how)
    assert job.state() == "running"


def test_any_call_may_fail_while_more_leaves_or_all_comes_back(world):
    program = Program(world, keep=1, pack=0)
    address = program("allocate(18)")
    for nth in range(1, 1000):
        program(f"[flip({address}, i * 48 * MIB) for i in range(3)]")
        program.do("lock")
        program.order(PARK_PART=1)
        world.set("fail-nth", nth)
        went, came = not program.refusal(PARK_PART=12 * MIB), not program.act("restore")[0]
        world.set("fail-nth", 0)
        program.do("unlock")
        assert program.intact(), nth
        if went and came and nth > 70:
            break
    assert program("cuda.standin_leftovers()") == 0


def test_an_image_shows_allocations_and_takes_edits_across_pieces(world):
    program = Program(world)
    address = program("allocate(24)")
    program.do("lock", "park")
    program.order(PATCH=f"{address + 8 * MIB - 1}:c0ffee")
    program.do("checkpoint")
    shown = world.ckptscope("image", "map", "--pid", program.pid, "--json")
    assert str(address) in shown.stdout and str(address + 8 * MIB) not in shown.stdout
    program.do("restore", "unlock")
    assert program(f"read({address + 8 * MIB - 1}, 3)") == b"\xc0\xff\xee"


def test_a_refill_takes_the_room_that_another_job_gives_back(world):
    first, second = Program(world), Program(world)
    first("allocate(32)")
    coming = Job([first.pid])
    coming.suspend(keep_context=True)
    second("allocate(64, 'zeros')")
    world.set("capacity", 80 * MIB)
    leaving = Job([second.pid])
    leaving.lock()
    waiter = threading.Thread(target=coming.resume, kwargs={"wait": 20, "overlap": True})
    waiter.start()
    time.sleep(0.3)
    assert waiter.is_alive()
    leaving.suspend(keep_context=True)
    waiter.join()
    assert coming.state() == "running" and first.intact()


def test_only_whole_dead_chunks_are_dropped(card):
    program = Program(card, keep=1)
    _, cache = program("allocate(8), allocate(20)")
    program.cycle(park=True)
    assert program(f"dead({cache}, 1, {19 * MIB})") == 16 * MIB
    program(f"went({cache}, 2 * MIB, 18 * MIB)")
    for parks in (True, False):
        out, back = program.cycle(park=parks)
        assert out.dropped_bytes == back.dropped_bytes == 16 * MIB and not out.zero_bytes
        assert program.order().host_bytes == back.moved_bytes == 12 * MIB


def test_dead_memory_leaves_first_and_is_never_copied_ahead(world):
    program = Program(world, keep=1)
    _, _, cache = program("allocate(8), allocate(8, 'zeros'), allocate(8)")
    program(f"dead({cache}), shim.ckptscope_alive()")
    assert program.order(COPY_AHEAD=1).host_bytes == 8 * MIB and program.intact()
    program(f"dead({cache}), went({cache}, 0, 8 * MIB)")
    assert park(program, 8)[0].dropped_bytes == 8 * MIB


@pytest.mark.parametrize("end", ["shim.ckptscope_alive()", "free(a), allocate(8)"])
def test_a_mark_ends_when_it_is_taken_back_or_its_memory_is_freed(world, end):
    program = Program(world)
    program(f"dead(a := allocate(8)), {end}")
    assert program.cycle()[0].dropped_bytes == 0
