"""While memory is away the program's calls wait, and they go on however a step ends."""

import os
import select
import signal
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptscope import Process
from ckptscope.errors import Error
from support.direct import Program
from support.standin import MIB

CALLS = {
    "to the host": "cuda.cuMemcpyDtoH_v2(byref(u64()), u64(a), u64(8))",
    "to the GPU": "cuda.cuMemcpyHtoDAsync_v2(u64(a), bytes(blocks[a][:8]), u64(8), None)",
    "either way": "cuda.cuMemcpy(byref(u64()), u64(a), u64(8))",
    "a word": "cuda.cuStreamWriteValue32_v2(None, u64(a), 0, 0)",
    "a graph's node": "add_memset_node(a)",
}
ECHO = (
    "cuda.cuLaterEcho(got := (u64 * 10)(), 1, ctypes.c_float(2), 3, 4, 5, 6, u64(7), "
    "ctypes.c_double(8), u64(9), u64(10)), list(got)"
)


def waits(program):
    return not select.select([program.popen.stdout], [], [], 0.15)[0]


def answer(program):
    return program.popen.stdout.readline().strip()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_call_that_is_begun_while_memory_is_away_waits_and_succeeds(card, call):
    program = Program(card)
    program("(a := allocate(4, 'zeros'))")
    for out, back in (["park"], []), (["checkpoint"], ["restore"]):
        program.do("lock", *out)
        program.send(call)
        assert waits(program)
        program.do(*back, "unlock")
        assert answer(program) == "0" and program.intact()
        assert program.order().outcomes["restore"].total_bytes == 4 * MIB


def test_threads_that_copy_without_a_pause_never_keep_memory_from_moving(card):
    program = Program(card)
    program("allocate(2), (copiers := Copiers()) and 0")
    for number in range(30):
        out, _ = program.cycle(park=number % 10)
        assert (out.total_bytes, out.why_not) == (8 * MIB, None)
    failures, rounds = program("copiers.stop()")
    assert not failures and rounds


def test_a_lock_waits_for_a_call_that_has_looked_its_address_up(world):
    program = Program(world)
    program("(a := allocate(4))")
    world.faults("hold-lookup")
    program.send(CALLS["to the host"])
    world.holding()
    locking = ThreadPoolExecutor().submit(program.do, "lock")
    time.sleep(0.1)
    assert not locking.done()
    world.faults()
    locking.result()
    assert answer(program) == "0"
    program.do("park", "unlock")
    assert program.intact()


def test_a_call_that_outlasts_the_lock_leaves_the_memory_to_the_driver(world):
    program = Program(world)
    program("(a := allocate(4))")
    world.faults("hold-lookup")
    program.send(CALLS["to the host"])
    world.holding()
    Process(program.pid).lock(timeout_ms=400)
    (left_ms,) = struct.unpack_from("I", world.commands(program.pid)[-1], 8)
    assert 0 < left_ms <= 200  # the driver gets only the rest of the timeout
    world.faults()
    assert "had not returned" in program.refusal(PARK=1)
    program.do("checkpoint", "restore", "unlock")
    assert answer(program) == "0" and program.intact()
    assert program.cycle()[0].why_not is None


def test_the_gate_opens_after_a_step_that_fails(world):
    program = Program(world)
    program("allocate(4)")
    world.faults("long-kernel")
    with pytest.raises(Error, match="did not finish"):
        Process(program.pid).lock(timeout_ms=20)
    world.faults("fail-checkpoint")
    assert program.intact()
    world.ckptscope("suspend", "--pid", program.pid, status=1)
    assert program.intact()


def test_the_gate_stays_closed_after_a_refill_that_fails(world):
    program = Program(world)
    program("(a := allocate(4))")
    program.do("lock", "park")
    program.send(CALLS["a graph's node"])
    world.faults("fail-call-cuMemCreate;")
    assert program.act("unlock")[0] and waits(program)
    world.faults()
    program.do("unlock")
    assert answer(program) == "0"


def test_a_signal_does_not_let_a_call_through(card):
    program = Program(card)
    program("(a := allocate(4)), signal.signal(signal.SIGUSR1, lambda *_: None) is None")
    program.do("lock", "park")
    program.send(CALLS["a graph's node"])
    assert waits(program)
    os.kill(program.pid, signal.SIGUSR1)
    assert waits(program)
    program.do("unlock")
    assert answer(program) == "0"


def test_a_child_that_is_forked_meanwhile_is_not_held(world):
    program = Program(world)
    program("allocate(4)")
    program.do("lock", "park")
    assert program(f"in_child(lambda: ({ECHO})[0])") == 77


def test_a_program_can_suspend_and_resume_itself(card):
    program = Program(card)
    program("allocate(4)")
    for step in ("Lock", "Checkpoint", "Restore", "Unlock"):
        assert program(f"cuda.cuCheckpointProcess{step}(os.getpid(), bytes(64))") == 0
    assert program.intact() and program.order().outcomes["restore"].total_bytes == 4 * MIB


def test_a_later_drivers_function_waits_too_and_gets_all_its_arguments(world):
    program = Program(world)
    program("allocate(4)")
    program.do("lock", "park")
    program.send(ECHO)
    assert waits(program)
    program.do("unlock")
    assert answer(program) == str((77, [*range(1, 11)]))


def test_what_a_later_drivers_function_is_given_is_never_moved(world):
    program = Program(world)
    program("(a := create(2)), (b := allocate(4)), allocate(8)")
    assert program("cuda.cuLaterBindMem(u64(0), u64(handles[a]))") == 0
    assert program(ECHO.replace("u64(10)", "u64(b + 9)") + "[9] - b") == (77, 9)
    assert program.cycle()[0].total_bytes == 8 * MIB
