"""Whatever fails, the process keeps its data, and never runs without it."""

import hashlib
import os
import resource

import pytest

from ckptscope.checkpoint.driver.pipe import Connection
from ckptscope.checkpoint.driver.protocol import Op, command
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel
from support import freezer, standin
from support.direct import Program
from support.guard import send, toggle
from support.operating import GPU0, GPU1
from support.standin import MIB, ROOT, wait_for


@pytest.fixture
def program(world):
    program = Program(world, guard=0)
    program("allocate(2), allocate(2, 'bf16'), create(2, 'zeros')")
    return program


def test_a_refill_without_room_can_be_tried_again_and_no_unlock_gets_past(world, program):
    program("allocate(16)")
    program.do("lock", "checkpoint")
    world.set("free", 6 * MIB)
    for action in ("restore", "unlock", "restore"):
        assert program.act(action) == (2, "locked")
        status = program.order()
        assert status.parked and sum(status.away.values()) == 22 * MIB
    assert toggle(program) == (2, "locked")
    program.do("checkpoint")
    assert toggle(program) == (2, "locked")
    world.set("free", 100 * MIB)
    assert toggle(program) == (0, "running") and program.intact()


@pytest.mark.parametrize("threads", [1, 0], ids=["in place", "all threads"])
def test_memory_comes_back_where_nothing_can_be_pinned(world, program, threads):
    program.order(CKPTSCOPE_THREADS=threads)
    program.do("lock", "checkpoint")
    world.faults("fail-call-cuMemHostRegister_v2;")
    program.do("restore", "unlock")
    assert program.intact()


def test_a_toggle_keeps_its_device_map_and_the_new_gpu_is_known(world, program):
    world.set("gpus", 2)
    toggle(program)
    assert send(program, Op.TOGGLE, moves=[(GPU0, GPU1)]) == (0, "running")
    program.do("lock", "park")
    assert list(program.order().away) == [GPU1]


def test_a_limit_on_memory_is_left_to_the_path_that_can_keep_it(program, disk):
    program.order(CKPTSCOPE_SPILL=disk, CKPTSCOPE_MAX_RAM=64 * MIB)
    assert "MAX_RAM" in program.cycle()[0].why_not


def test_a_wrong_byte_on_the_way_in_never_reaches_the_program(world, program):
    program.do("lock", "park")
    world.faults("flip-on-the-way")
    assert program.act("unlock") == (999, "locked")
    assert "wrong digest" in program.order().outcomes["restore"].why_not
    world.faults()
    program.do("restore", "unlock")
    assert program.intact()


def test_the_driver_fails_after_we_have_unmapped(world, program):
    world.faults("fail-checkpoint")
    program.do("lock")
    assert program.act("checkpoint") == (304, "locked") and program.order().parked
    program.do("unlock")
    assert toggle(program) == (304, "running") and program.intact()


@pytest.mark.parametrize("threads", [1, 0], ids=["in place", "all threads"])
@pytest.mark.parametrize("way", ["out", "in"])
def test_each_of_our_calls_fails_in_turn(world, program, way, threads):
    program.order(CKPTSCOPE_THREADS=threads)
    marker = world.folder / f"failed-nth.{program.pid}"
    for nth in range(1, 200):
        marker.unlink(missing_ok=True)
        program.do("lock", *["park"] * (way == "in"))
        world.set("fail-nth", nth)
        result, _ = program.act("checkpoint" if way == "out" else "restore")
        world.set("fail-nth", 0)
        assert not result if way == "out" else bool(result) == program.order().parked
        program.do(*["restore"] * (way == "out"), "unlock")
        assert program.intact() and program("cuda.standin_leftovers()") == 0, nth
        if not marker.exists():
            break
    assert 20 < nth < 199


def test_a_peer_keeps_its_access_whichever_call_fails(world):
    world.set("devices", 2)
    program = Program(world, guard=0)
    address = program("allocate(2)")
    program("primary(1), call('cuCtxEnablePeerAccess', c_void_p(context), 0)")
    for nth in range(1, 5):
        program.do("lock")
        world.set("fail-nth", nth)
        program.do("checkpoint")
        world.set("fail-nth", 0)
        program.do("restore", "unlock")
        assert program(f"access({address}, 1)") == 3 and program.intact(), nth


def test_memory_that_a_failed_refill_could_not_give_back_still_gets_its_zeros(world, program):
    program.do("lock", "park")
    world.faults("fail-call-cuMemsetD32Async;", "fail-call-cuMemUnmap;")
    assert program.act("unlock") == (999, "locked")
    world.faults("fail-call-cuMemUnmap;")
    assert program.act("unlock") == (0, "running") and program.intact()


def test_host_memory_runs_out(world, program):
    program("allocate(128, 'random')")
    program.do("lock")
    limit = procfs.memory_bytes(program.pid, "VmSize") + 64 * MIB
    resource.prlimit(program.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    assert program.act("checkpoint") == (2, "locked")
    assert "host memory" in program.refusal(PARK=1)
    resource.prlimit(program.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    program.do("unlock")
    assert program.intact()


def test_a_capture_in_another_thread_does_not_stop_it(world, program):
    world.faults("capturing")
    assert program.cycle()[0].why_not is None


def test_it_acts_only_in_the_right_state(program):
    assert program.act("checkpoint") == (401, "running")
    assert program.refusal(PARK=1) == "it is not locked"
    assert not program.order().outcomes
    program.do("lock", "park")
    assert program.refusal(COPY_AHEAD=1)
    assert program.order(PREPARE=0, CKPTSCOPE_DIRECT=0, CKPTSCOPE_FAST=0).host_bytes
    program.do("unlock")
    assert program.intact()


def test_a_toggle_is_finished_for_a_client_that_has_left(world, program):
    world.faults("hold-lock")
    with Connection(program.pid) as connection:
        os.write(connection._commands, command(Op.TOGGLE))
        world.holding()
    world.faults()
    wait_for(lambda: program.order().away)
    assert toggle(program) == (0, "running") and program.intact()


def test_beside_frozen_threads_it_leaves_no_thread(program):
    with Connection(program.pid) as connection:
        service = connection._thread.tid
    program.do("lock")
    with freezer.frozen(program.pid) as held, freezer.running(service):
        for action in ("checkpoint", "restore"):
            program.do(action)
            assert freezer.threads(program.pid) == held
    program.do("unlock")
    assert program.intact() and program.order().outcomes["restore"].total_bytes == 6 * MIB


def test_without_a_ptx_compiler_it_takes_the_staging_path(world):
    world.faults("no-jit")
    program = Program(world)
    program("allocate(8), create(2)")
    assert "ptxjitcompiler" in program.cycle()[0].why_not
    assert channel.ask(program.pid).outcomes["checkpoint"].accelerated_bytes >= 10 * MIB


def test_a_driver_that_we_do_not_recognise_takes_the_staging_path(world, tmp_path):
    libraries = standin.build(tmp_path, "-DPLAIN_FUNCTIONS")
    program = Program(world, {"LD_LIBRARY_PATH": str(libraries)})
    program("allocate(8)")
    assert "not stubs that we recognise" in program.cycle()[0].why_not
    assert channel.ask(program.pid).outcomes["checkpoint"].accelerated_bytes >= 8 * MIB


def test_the_committed_ptx_is_current():
    names = "direct/kernels.cu direct/kernels.h base/codec.h base/digest.h base/portable.h"
    sources = b"".join((ROOT / "shims" / name).read_bytes() for name in names.split())
    first_line = (ROOT / "shims/direct/kernels.ptx").read_text().partition("\n")[0]
    assert hashlib.sha256(sources).hexdigest() in first_line, "run scripts/make-kernels"
