"""The real shim in a program that uses the stand-in driver.

The stand-in fails a phase if its buffer is not all zeros or if errno changes, so every cycle here
checks those too.
"""

import json
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from ckptscope import DriverError, Process
from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.driver.pipe import Connection
from ckptscope.checkpoint.driver.protocol import Op, command
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel, orders
from ckptscope.checkpoint.shim.prepare import await_background
from support import standin
from support.direct import Program
from support.standin import MIB, ROOT, TARGET, Target, compile_c

MANY_CORES = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


def out(target):
    assert Process(target.pid).toggle(force=True) == "checkpointed"
    return channel.ask(target.pid)


def back(target):
    assert Process(target.pid).toggle(force=True) == "running"
    assert target.intact()
    return await_background(target.pid)


def cycle(target):
    out(target)
    return back(target).outcomes


def kib(target, key):
    return int(procfs.status(target.pid)[key].split()[0])


@contextmanager
def midway(world, target, phase):
    """The block runs while the driver is between two chunks of that phase."""
    world.faults(f"hold-{phase}")
    with ThreadPoolExecutor() as pool:
        toggling = pool.submit(Process(target.pid).toggle, force=True)
        try:
            world.holding()
            yield
        finally:
            world.faults()
        toggling.result()


def test_a_cycle_is_accelerated_and_leaves_nothing_behind(world):
    target = world.start("run", mib=32)
    threads, resident = target.threads(), kib(target, "RssAnon")
    out(target)
    assert target.threads() == threads
    status = back(target)
    for outcome in status.outcomes.values():
        assert outcome.why_not is None
        assert outcome.copied_bytes == 36 * MIB + 300_007 + 4096
        assert outcome.accelerated_bytes == outcome.copied_bytes - 4096
    assert status.kept_bytes == status.staging_bytes == 0
    standin.wait_for(lambda: target.threads() == threads)
    assert kib(target, "RssAnon") < resident + 16 * 1024


def test_a_kept_buffer_is_reused_as_zeros_when_the_footprint_grows_and_shrinks(world):
    target = world.start("run", "--keep")
    assert not cycle(target)["checkpoint"].reused_buffer
    for change in ("None", "allocate(21_000_001)", "free_all(), allocate(5_000_003)"):
        target.ask(change)
        assert cycle(target)["checkpoint"].reused_buffer
    assert await_background(target.pid).kept_bytes < 10 * MIB


def test_a_fork_gets_a_live_image_but_not_an_idle_buffer(world):
    target = world.start("run", "--keep")
    cycle(target)
    image = out(target).staging_address
    assert target.ask(f"in_child(lambda: mapped({image}))") == "1"
    back(target)
    assert target.ask(f"mapped({image}), in_child(lambda: mapped({image}))") == "(True, 0)"


@pytest.mark.parametrize("phase", ["checkpoint", "restore"])
def test_a_fork_during_a_phase_harms_neither_side(world, phase):
    target = world.start("run", "--keep")
    if phase == "restore":
        out(target)
    own_cycle = (
        "call('cuInit', 0) or blocks.clear() or allocate(9 << 20)"
        " or cuda.cuCheckpointProcessLock(os.getpid(), None)"
        " or cuda.cuCheckpointProcessCheckpoint(os.getpid(), None)"
        " or cuda.cuCheckpointProcessRestore(os.getpid(), None)"
        " or cuda.cuCheckpointProcessUnlock(os.getpid(), None) or check()"
    )
    with midway(world, target, phase):
        world.faults(f"hold-{phase}", pid=target.pid)
        world.faults()
        try:
            assert target.ask(f"in_child(lambda: {own_cycle})") == "0"
        finally:
            world.faults(pid=target.pid)
    if phase == "checkpoint":
        back(target)
    assert target.intact() and cycle(target)["restore"].accelerated_bytes


@MANY_CORES
def test_workers_have_their_own_name_and_block_signals(world):
    target = world.start("run")
    with midway(world, target, "checkpoint"):
        standin.wait_for(lambda: sum(name.startswith("cuda0") for name in target.threads()) == 1)
        tasks = Path(f"/proc/{target.pid}/task").iterdir()
        masks = [
            int(procfs.status(int(task.name))["SigBlk"], 16)
            for task in tasks
            if (task / "comm").read_text() == "ckptscope\n"
        ]
    assert masks and all(mask == 2**64 - 1 - (1 << 8) - (1 << 18) for mask in masks)


@MANY_CORES
def test_affinity_is_read_again_at_each_phase(world):
    target = world.start("run")
    assert out(target).outcomes["checkpoint"].threads > 1
    os.sched_setaffinity(service.service_thread(target.pid).tid, [min(os.sched_getaffinity(0))])
    assert back(target).outcomes["restore"].threads == 1


def test_a_second_live_map_is_left_to_the_driver(world):
    target = world.start("run", "--keep")
    cycle(target)
    world.faults("second-map")
    assert cycle(target)["restore"].accelerated_bytes > 20 * MIB


def test_a_map_that_we_do_not_recognise_is_left_to_the_driver(world):
    target = world.start("run")
    world.faults("plain-map")
    outcome = cycle(target)["checkpoint"]
    assert outcome.accelerated_bytes == 0 and "no staging buffer" in outcome.why_not


def test_a_failed_checkpoint_gives_its_buffer_back(world):
    target = world.start("run")
    world.faults("fail-checkpoint")
    with pytest.raises(DriverError):
        out(target)
    assert await_background(target.pid).staging_bytes == 0
    world.faults()
    assert cycle(target)["checkpoint"].accelerated_bytes


def test_the_image_survives_a_failed_restore(world):
    target = world.start("run", "--skip-zeros")
    out(target)
    world.faults("fail-restore")
    with pytest.raises(DriverError):
        back(target)
    world.faults()
    assert back(target).outcomes["restore"].accelerated_bytes


def test_when_our_map_fails_the_driver_maps_its_own(world):
    target = world.start("run", mib=32)
    size = out(target).staging_bytes
    back(target)
    limit = kib(target, "VmSize") * 1024 + size + MIB  # we need 2 MiB more, for alignment
    resource.prlimit(target.pid, resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    assert "could not be mapped" in out(target).outcomes["checkpoint"].why_not
    resource.prlimit(target.pid, resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
    back(target)


@pytest.mark.parametrize(
    "options", [["--keep"], ["--skip-zeros"], ["--max-ram", "64MiB", "--spill"]]
)
def test_when_no_thread_can_start_the_service_thread_does_the_work(
    world, tmp_path, request, options
):
    if "--spill" in options:
        options = [*options, request.getfixturevalue("disk")]
    (tmp_path / "no_clone.c").write_text("int clone(void) { return -1; }")
    library = compile_c(tmp_path / "no_clone.so", "-shared", "-fPIC", tmp_path / "no_clone.c")
    preloads = {"LD_PRELOAD": f"{world.env['LD_PRELOAD']}:{library}"}
    target = world.start("run", *options, mib=80, env=preloads)
    for _ in range(2):
        assert [(o.threads, o.why_not) for o in cycle(target).values()] == [(1, None)] * 2


@pytest.mark.parametrize("setting", ["THREADS=many", "COPY=sse9", "KEEP=yes", "MAX_RAM=1000"])
def test_an_invalid_variable_means_the_stock_path_and_is_named(world, setting):
    name, value = f"CKPTSCOPE_{setting}".split("=")
    target = world.start("run", env={name: value})
    assert cycle(target)["checkpoint"].accelerated_bytes == 0
    assert name in world.ckptscope("status", "--pid", target.pid).stdout


@pytest.mark.parametrize("flags", [["-Wl,-z,now,-z,relro"], ["-fno-plt", "-Wl,-z,now,-z,relro"]])
def test_read_only_import_slots_are_patched_too(world, tmp_path, flags):
    target = world.start("run", env={"LD_LIBRARY_PATH": str(standin.build(tmp_path, *flags))})
    assert cycle(target)["restore"].accelerated_bytes > 20 * MIB


def test_the_drivers_own_toggle_is_accelerated(world):
    target = world.start("run")
    for state, name in ((2, "checkpoint"), (0, "restore")):
        with Connection(target.pid) as connection:
            assert connection.ask(command(Op.TOGGLE))[:2] == (0, state)
        status = channel.ask(target.pid)
        assert status.last_phase == name and status.outcomes[name].accelerated_bytes
    assert target.intact()


def test_the_driver_never_sees_a_message_for_the_shim(world):
    target = world.start("run")
    assert channel.ask(target.pid, *orders.settings({"CKPTSCOPE_KEEP": "1"})).keep
    assert world.commands(target.pid)[-1] == b"\1".ljust(2064, b"\0")


def test_zeros_take_no_memory_even_where_there_was_data(world):
    target = world.start("run", "--keep", mib=64)
    cycle(target)
    world.ckptscope("boost", "--pid", target.pid, "--skip-zeros")
    target.ask("free_all(), allocate(64 << 20, zeros=(1_000_001, 60_000_003))")
    out(target)
    image = kib(target, "RssAnon")
    back(target)
    assert 7 * 1024 < image - kib(target, "RssAnon") + 4096 < 16 * 1024


def spill_files(target, disk):
    links = procfs.descriptors(target.pid).items()
    return [Path(f"/proc/{target.pid}/fd/{fd}") for fd, to in links if Path(to).parent == disk]


@pytest.mark.parametrize("more", [[], ["--skip-zeros"]])
def test_what_exceeds_the_limit_goes_to_a_private_file_that_is_never_reused(world, disk, more):
    target = world.start("run", "--spill", disk, "--max-ram", "64MiB", *more, mib=160)
    resident = kib(target, "RssAnon") + kib(target, "RssFile")
    for _ in range(2):
        assert out(target).outcomes["checkpoint"].spilled_bytes > 100 * MIB
        assert kib(target, "RssAnon") + kib(target, "RssFile") < resident + 64 * 1024
        (file,) = spill_files(target, disk)
        assert file.stat().st_mode & 0o777 == 0o600 and file.stat().st_nlink == 0
        back(target)
        assert not spill_files(target, disk) and not list(disk.iterdir())


def test_a_program_that_replaces_our_descriptor_keeps_its_file_and_its_data(world, disk):
    target = world.start("run", "--spill", disk, "--max-ram", "64MiB", mib=80)
    out(target)
    (file,) = spill_files(target, disk)
    target.ask(f"os.dup2(os.open('/dev/null', 0), {file.name})")
    back(target)
    assert os.readlink(file) == "/dev/null"


@pytest.mark.parametrize("trouble", ["file size limit", "no file could be made", "in memory"])
def test_a_spill_that_cannot_be_reserved_stays_in_memory_and_says_why(world, disk, trouble):
    target = world.start("run", "--spill", disk, "--max-ram", "64MiB", mib=80)
    if trouble == "file size limit":
        resource.prlimit(target.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    else:
        folder = "/dev/shm" if trouble == "in memory" else str(disk / "gone")
        channel.ask(target.pid, *orders.settings({"CKPTSCOPE_SPILL": folder}))
    outcome = cycle(target)["checkpoint"]
    assert outcome.spilled_bytes == 0 and trouble in outcome.why_not_spilled
    assert trouble in world.ckptscope("status", "--pid", target.pid).stdout


def test_many_cycles_in_every_mode_under_the_sanitizers(world, disk, tmp_path, asan_runtime):
    sanitize = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fvisibility=hidden"]
    sources = [f"-I{ROOT}/shims", *ROOT.glob("shims/*/*.c")]
    shim = compile_c(
        tmp_path / channel.LIBRARY, "-shared", "-fPIC", "-Wl,-z,now", *sanitize, *sources
    )
    (tmp_path / "recording").mkdir()
    env = {
        "LD_PRELOAD": f"{shim}:{asan_runtime}:{world.env['LD_PRELOAD']}",
        # The shim must come first, and its raw threads cannot have fake stacks.
        "ASAN_OPTIONS": "detect_leaks=0:verify_asan_link_order=0:detect_stack_use_after_return=0",
        "CKPTSCOPE_RECORD": str(tmp_path / "recording"),
    }
    target = Target(world.popen([*TARGET, 70], env=env))
    for settings in (
        {"KEEP": "1"},
        {"COPY": "portable"},
        {"SKIP_ZEROS": "1"},
        {"SPILL": str(disk), "MAX_RAM": str(64 * MIB)},
    ):
        channel.ask(
            target.pid, *orders.settings({f"CKPTSCOPE_{k}": v for k, v in settings.items()})
        )
        assert cycle(target)["restore"].accelerated_bytes > 70 * MIB
    assert target.finish() == 0

    program = Program(world, env, keep=1)
    program("allocate(5), allocate(10, 'bf16'), allocate(2, 'deceptive'), create(2, 'zeros')")
    for given in ({"COPY_AHEAD": 1}, {"CKPTSCOPE_THREADS": 1}, {"CKPTSCOPE_STORE": disk}):
        program.order(**given)
        assert program.cycle()[1].packed_bytes >= 10 * MIB
    assert program.finish() == 0


def test_a_soak_across_the_modes_loses_no_word_and_leaks_nothing(world, disk):
    done = world.run([sys.executable, ROOT / "benchmarks" / "soak.py", disk, 40, "100MiB"])
    assert done.returncode == 0 and "40 cycles, no wrong word" in done.stdout, done.stderr


def test_status_of_a_process_without_the_shim(world):
    target = world.start()
    status = json.loads(world.ckptscope("status", "--pid", target.pid, "--json").stdout)
    assert (status["shim"], status["accelerated_bytes"]) == (False, 0)
    assert "not loaded" in status["why_not"]
