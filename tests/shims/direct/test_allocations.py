"""Memory on the direct path behaves as the driver's own does."""

import subprocess
import time

import pytest

from support.direct import Program
from support.standin import MIB, wait_for


def test_handles_outlast_cycles(card):
    program = Program(card)
    kept, released = program("create(4), create(2)")
    assert program(f"release(handles[{released}])") == 0
    assert program.cycle()[0].total_bytes == 6 * MIB
    moved = program(f"remap({kept})")
    assert program(f"retain({moved + 9}) == handles[{moved}]")
    assert program.cycle(park=True)[0].total_bytes == 6 * MIB
    assert program(f"[release(handles[{moved}]) for _ in range(3)]") == [0, 0, 1]
    program(f"unmap({moved}) and unmap({released}) and None")
    assert program.order().tracked_bytes == 0


def test_what_is_unmapped_or_mapped_twice_is_left_to_the_driver(card):
    program = Program(card)
    hidden, twice, _ = program("create(2), create(2), allocate(2)")
    program(f"(data := unmap({hidden})) and None")
    alias = program(f"map_handle(handles[{twice}], CHUNK)")
    assert program.cycle()[0].total_bytes == 2 * MIB
    assert program(f"read(map_handle(handles[{hidden}], CHUNK), CHUNK) == data")
    program(f"flip({twice}, 77)")
    assert program(f"read({alias}, CHUNK) == blocks[{twice}]")


def test_a_retained_handle_outlasts_an_export_and_a_free(card):
    """NCCL frees so: retain, release, unmap, release."""
    program = Program(card)
    for _ in range(3):
        program("(a := create(2)), (kept := retain(a)), os.close(export(handles[a]))")
        assert program("retain(a) == kept == handles[a]")
        assert program("release(kept), len(data := unmap(a)), release(kept)") == (0, 2 * MIB, 0)
        assert program("read(b := map_handle(kept, CHUNK), CHUNK) == data")
        program("call('cuMemUnmap', u64(b), u64(CHUNK))")
        assert program("release(kept), release(kept)") == (0, 1)
    assert not program.status().sharing.exported_bytes


def test_large_allocations_say_that_they_are_cumemallocs(card):
    program = Program(card)
    program("(a := allocate(20) + 12 * MIB), (b := create(2))")
    ipc_capable, handle_types, sync_memops = 10, 14, 6
    asked = f"[attribute({ipc_capable}, p) for p in (a, b)], attribute({handle_types}, a)"
    assert program(asked) == ([1, 0], 0)
    assert program(f"retain(a), attribute({sync_memops}, a)") == (1, 0)
    program(f"call('cuPointerSetAttribute', byref(u64(1)), {sync_memops}, u64(a))")
    assert program(f"attribute({sync_memops}, a)") == 1
    assert program("call('cuCtxGetFlags', byref(flags := u64())) or flags.value") & 0x80
    assert program.cycle(park=True)[0].total_bytes == 2 * MIB  # a network card may know the first


@pytest.mark.parametrize(
    "call",
    [
        "'cuMemGetHandleForAddressRange', None, u64(a), u64(CHUNK)",
        "'cuMulticastBindAddr', 0, 0, u64(a), u64(CHUNK)",
        "'cuMulticastBindMem', 0, 0, u64(handles[a])",
    ],
)
def test_memory_that_a_device_may_know_never_moves(world, call):
    program = Program(world)
    program(f"(a := create(2)), allocate(4), call({call})")
    assert program.cycle()[0].total_bytes == 4 * MIB


def test_a_call_that_fails_because_of_us_is_explained_once(world):
    program = Program(world, stderr=subprocess.PIPE)
    address, name = program("allocate(2)"), "cuMemGetHandleForAddressRange"
    world.faults(f"fail-call-{name};")
    for _ in range(2):
        assert program(f"cuda.{name}(byref(u64()), u64({address}), u64(CHUNK), 1, u64(0))")
    assert program(f"retain({address})") == 1
    assert program.order().refused_call == name
    assert program.cycle(park=True)[0].total_bytes == 2 * MIB
    program.finish()
    assert program.popen.stderr.read().count(f"{name} failed") == 1


def test_every_way_to_free(card):
    program = Program(card, keep=1)
    plain, ordered, _ = program("allocate(2), allocate(4), allocate(8)")
    program.cycle(park=True)
    program(
        f"free({plain}), call('cuMemFreeAsync', u64({ordered}), None), blocks.pop({ordered}) and 0"
    )
    assert program(f"cuda.cuMemFree_v2(u64({plain}))") != 0
    assert program.cycle(park=True)[0].total_bytes == program.order().host_bytes == 8 * MIB


def test_several_contexts_and_their_ends(card):
    program = Program(card)
    program("allocate(2)")
    second, theirs = program("new_context(), allocate(4)")
    assert program.cycle()[0].total_bytes == 6 * MIB
    program(f"call('cuCtxDestroy_v2', c_void_p({second})), blocks.pop({theirs}) and 0, primary()")
    assert program.cycle(park=True)[0].total_bytes == 2 * MIB
    program("call('cuDevicePrimaryCtxReset_v2', 0), blocks.clear()")
    assert program.order().tracked_bytes == 0
    program("primary(), allocate(8)")
    assert program.cycle(park=True)[0].total_bytes == 8 * MIB


def test_a_green_context_is_not_taken_for_the_primary_one_that_came_before_it(world):
    program = Program(world)
    reset = "call('cuDevicePrimaryCtxReset_v2', 0), blocks.clear()"
    program(f"allocate(2), {reset}")
    world.faults("green")
    program("new_context(), allocate(2)")
    world.faults()
    assert "green" in program.order().why_not
    program(f"primary(), allocate(4), {reset}")
    assert program.order().tracked_bytes == 0


def test_two_gpus_with_peer_access(world):
    world.set("devices", 2)
    program = Program(world)
    before = program("allocate(2)")
    program("primary(1), allocate(4), call('cuCtxEnablePeerAccess', c_void_p(context), 0)")
    after = program("primary(0) and allocate(2)")
    program.do("lock", "checkpoint")
    assert list(program.order().away.values()) == [4 * MIB, 4 * MIB]
    program.do("restore", "unlock")
    assert program.intact() and program(f"access({before}, 1), access({after}, 1)") == (3, 3)


def test_a_thread_caught_in_an_allocation_holds_nothing_up(world):
    program = Program(world)
    program("allocate(4)")
    world.faults("hold-map")
    program.send("allocate(2)")
    world.holding()
    program.do("lock")
    world.faults()
    program.do("checkpoint", "restore", "unlock")
    assert program.popen.stdout.readline() and program.intact()
    assert program.order().outcomes["checkpoint"].total_bytes == 4 * MIB


def test_a_free_waits_until_the_memory_is_back(world):
    program = Program(world)
    address, _ = program("allocate(4), allocate(2)")
    program.do("lock", "park")
    program.send(f"free({address})")
    program.do("checkpoint", "restore", "unlock")
    wait_for(lambda: program.order().tracked_bytes == 2 * MIB)
    assert program.popen.stdout.readline() == "None\n" and program.intact()


def test_a_forked_child_takes_nothing_along(world):
    program = Program(world, keep=1)
    program("allocate(64)")
    program.cycle()
    pages = "int(open('/proc/self/statm').read().split()[1])"
    assert program(f"(ours := {pages}) and in_child(lambda: (ours - {pages}) >> 8)") >= 64
    assert program.cycle()[0].moved_bytes == 0


@pytest.mark.parametrize(
    "query",
    [
        "cuda.cuPointerGetAttribute(byref(found := u64()), 2, u64(a)), found.value",
        "cuda.cuPointerGetAttributes(1, byref(u64(2)), byref(ctypes.pointer(found := u64())), "
        "u64(a)), found.value",
        "access(a, 0)",
    ],
    ids=["attribute", "attributes", "access"],
)
def test_no_query_sees_that_memory_is_away(card, query):
    program = Program(card)
    program("(a := allocate(4))")
    before = program.ask(query)
    program.do("lock", "park")
    program.send(query)
    time.sleep(0.2)
    program.do("unlock")
    assert program.popen.stdout.readline().strip() == before


@pytest.mark.parametrize(
    "end",
    [
        "call('cuGreenCtxCreate', byref(green := c_void_p()), None, 0), "
        "call('cuDevicePrimaryCtxRelease_v2', 0), call('cuGreenCtxDestroy', green)",
        "call('standin_end_primary', 0)",
    ],
    ids=["with a green one", "unseen"],
)
def test_a_primary_context_that_is_made_anew_is_not_taken_for_the_last(world, end):
    program = Program(world)
    program(f"allocate(2), {end}, blocks.clear()")
    program.do("lock", "park", "unlock")  # the stand-in aborts if the old one is used
    program("primary(), allocate(4)")
    assert program.cycle(park=True)[0].total_bytes == program.order().tracked_bytes == 4 * MIB
