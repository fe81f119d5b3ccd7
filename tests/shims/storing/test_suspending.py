"""`suspend --store` on both data paths, with the real shim and no CRIU."""

import fcntl
import json
import os
import resource
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import ckptscope
from ckptscope import Store
from ckptscope.checkpoint.driver.protocol import Op
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import store
from support.direct import Program
from support.snapshots import HARMS, chunk_names, files_in, harmed
from support.standin import MIB, compile_c

both_paths = pytest.mark.parametrize("direct", [0, 1], ids=["staging", "direct"])

LATE_FIRST_THREAD = """
#include <dlfcn.h>
#include <unistd.h>
static int (*body)(void *);
static int late(void *argument) { return usleep(500000), body(argument); }
int clone(int (*f)(void *), void *stack, int flags, void *argument, void *a, void *b, void *c) {
    if (!body) body = f, f = late;
    return ((__typeof__(&clone))dlsym(RTLD_NEXT, "clone"))(f, stack, flags, argument, a, b, c);
}
"""


def started(world, direct, *kinds, **settings):
    program = Program(world, direct=direct, **settings)
    for kind in kinds or ("bf16", "random", "zeros"):
        program(f"allocate(6, {kind!r})")
    return program


def suspend(world, program, folder, *flags, **options):
    return world.ckptscope("suspend", "-p", program.pid, "--store", folder, *flags, **options)


def resume(world, program, **options):
    return world.ckptscope("resume", "-p", program.pid, **options)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in files_in(folder))


@both_paths
def test_the_image_leaves_memory_for_private_files_and_comes_back(world, disk, direct):
    program, folder = started(world, direct, *["bf16", "random", "zeros"] * 2), disk / "new"
    program.settled()
    running, threads = procfs.memory_bytes(program.pid, "RssAnon"), program.threads()
    suspend(world, program, folder)
    assert procfs.memory_bytes(program.pid, "RssAnon") < running + 8 * MIB
    assert not [to for to in procfs.descriptors(program.pid).values() if str(disk) in to]
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}
    assert modes == {0o600, 0o700}
    # Of 36 MiB, 12 are zeros and 12 can be packed. The staging buffer has odd ends.
    assert 18 * MIB < stored_bytes(folder) < (21 if direct else 34) * MIB
    assert [pin.state for pin in Store(folder).pins()] == ["in use"]
    assert Store(folder).verify() == []

    resume(world, program)
    assert program.intact() and program.settled() and program.threads() == threads
    assert Store(folder).pins() == [] and str(disk) not in procfs.read(f"/proc/{program.pid}/maps")
    world.ckptscope("suspend", "-p", program.pid)  # the store was for that once
    assert Store(folder).pins() == []


@both_paths
def test_what_the_store_has_is_not_written_again(world, disk, direct):
    first, second = started(world, direct), started(world, direct)
    suspend(world, first, disk)
    before = {path: path.stat().st_ino for path in files_in(disk / "chunks")}
    second("flip(next(iter(blocks)), 5)")
    suspend(world, second, disk)
    assert len(chunk_names(disk)) == len(before) + 1
    assert all(path.stat().st_ino == inode for path, inode in before.items())
    assert 0 < store.status(second.pid).written_bytes <= 2 * MIB
    for program in (first, second):
        resume(world, program)
        assert program.intact()


def test_the_staging_path_reads_chunks_that_the_direct_path_packed(world, disk):
    packer, other = started(world, 1, "bf16"), started(world, 0, "bf16")
    suspend(world, packer, disk)
    packed = chunk_names(disk)
    # The stand-in's image starts with a context of 4 MiB and a gap of three pages.
    other("free(next(iter(blocks))) or rng.seed(1) or (data := made('bf16', 6 * MIB)) and 0")
    other("write(address := allocate(8, 'zeros'), data := bytes(CHUNK - 12288) + data)")
    other("blocks[address].__setitem__(slice(len(data)), data)")
    suspend(world, other, disk)
    assert all(name.endswith(".packed") for name in packed)
    assert store.status(other.pid).found_bytes == store.status(packer.pid).written_bytes
    resume(world, other)
    assert other.intact()


@pytest.mark.parametrize(("direct", "flags"), [(0, []), (1, []), (1, ["--keep-context"])])
def test_a_suspended_process_moves_there_without_the_driver(world, disk, direct, flags):
    program = started(world, direct)
    world.ckptscope("suspend", "-p", program.pid, *flags)
    in_memory, known = procfs.memory_bytes(program.pid, "RssAnon"), len(world.commands(program.pid))
    world.set("free", 0)
    suspend(world, program, disk, *flags)
    assert {c[0] for c in world.commands(program.pid)[known:]} <= {Op.GET_STATE, Op.HANDSHAKE}
    assert procfs.memory_bytes(program.pid, "RssAnon") < in_memory - 8 * MIB
    assert "Name that store" in suspend(world, program, disk / "other", *flags, status=1).stderr
    world.set("free", 1 << 34)
    resume(world, program)
    assert program.intact()


@both_paths
def test_a_store_from_the_start_serves_any_client(world, disk, direct):
    program = started(world, direct, store=disk / "store", keep=1)
    for _ in range(2):
        program.do("lock", "checkpoint")
        assert len(Store(disk / "store").pins()) == 1
        program.do("restore", "unlock")
        assert program.intact()
        program("flip(next(iter(blocks)), 5)")
    assert Store(disk / "store").verify() == [] and Store(disk / "store").pins() == []


def test_a_boosted_process_gains_too(world, disk):
    pytest.importorskip("frida")
    target = world.start()
    world.ckptscope("boost", "-p", target.pid)
    suspend(world, target, disk)
    assert store.status(target.pid).staging_bytes >= 16 * MIB
    resume(world, target)
    assert target.intact()


@both_paths
def test_chunks_that_are_not_in_the_page_cache_come_from_the_disk(world, disk, direct):
    program = started(world, direct)
    suspend(world, program, disk)
    for path in files_in(disk / "chunks"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    resume(world, program)
    assert program.intact()


def test_a_spilled_image_moves_there_too(world, disk):
    target = world.start("run", "--spill", disk, "--max-ram", "64MiB", mib=72)
    suspend(world, target, disk / "store")
    assert not [to for to in procfs.descriptors(target.pid).values() if str(disk) in to]
    assert str(disk) not in procfs.read(f"/proc/{target.pid}/maps")  # that would keep its blocks
    resume(world, target)
    assert target.intact()


@both_paths
def test_a_bad_chunk_stops_the_resume_until_it_is_put_back(world, disk, direct):
    program = started(world, direct)
    suspend(world, program, disk)
    chunks = files_in(disk / "chunks")
    for how, path in zip(HARMS, (chunks[0], chunks[-1], chunks[1]), strict=True):
        with harmed(path, how):
            assert path.name in resume(world, program, status=1).stderr
            assert ckptscope.Process(program.pid).state() in ("checkpointed", "parked")
            assert program.act("unlock")[0] != 0
    resume(world, program)
    assert program.intact()


@both_paths
def test_a_writer_mends_the_damaged_chunks_that_it_would_rely_on(world, disk, direct):
    first, second = started(world, direct), started(world, direct)
    suspend(world, first, disk)
    for path, how in zip(files_in(disk / "chunks"), HARMS, strict=False):
        data = path.read_bytes()
        path.write_bytes(HARMS[how](data, 1000) or b"")
    assert len(Store(disk).verify()) == len(HARMS)
    suspend(world, second, disk)
    assert Store(disk).verify() == []
    resume(world, first)
    assert first.intact()


@both_paths
def test_a_disk_without_room_leaves_it_running(world, disk, direct):
    program = started(world, direct)
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(program.pid, resource.RLIMIT_FSIZE, (MIB, unlimited))
    failure = json.loads(suspend(world, program, disk, "--json", status=1).stdout)
    assert "File too large" in failure[0]["error"] and failure[0]["code"] == "no_room"
    assert ckptscope.Process(program.pid).state() == "running" and program.intact()
    assert Store(disk).pins() == [] and store.status(program.pid).folder == ""


def test_a_restore_just_after_half_a_move_still_frees_what_was_moved(world, disk, tmp_path):
    (tmp_path / "late.c").write_text(LATE_FIRST_THREAD)
    library = compile_c(tmp_path / "late.so", "-shared", "-fPIC", tmp_path / "late.c")
    world.env["LD_PRELOAD"] += f":{library}"
    program = started(world, 1, *["bf16"] * 3, skip_zeros=1, threads=1)
    program("allocate(1.9)")
    running = procfs.memory_bytes(program.pid, "RssAnon")
    program.do("lock", "checkpoint")
    resource.prlimit(program.pid, resource.RLIMIT_FSIZE, (2 * MIB,) * 2)  # packed chunks fit
    assert program.refusal(STORE_CHOOSE=disk, STORE_FINISH=1)
    found = store.status(program.pid)
    assert found.image and found.why_not
    program.do("restore", "unlock")
    program.settled()
    assert procfs.memory_bytes(program.pid, "RssAnon") < running + 8 * MIB
    assert program.intact()


def test_the_pin_outlasts_a_checkpoint_that_ends_in_a_state_of_newer_drivers(world, disk):
    program = started(world, 1, "random", store=disk)
    program.do("lock")
    world.faults("hold-checkpoint")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(program.act, "checkpoint")
        world.holding()
        world.faults("state-4")
        assert reply.result() == (0, "checkpointing")
    Store(disk).remove()
    world.faults()
    program.do("restore", "unlock")
    assert program.intact() and Store(disk).pins() == []


def test_an_unusable_store_is_refused_before_anything_happens(world, disk):
    program, plain = started(world, 0), world.start()
    (disk / "file").touch()
    (disk / "damaged").mkdir()
    (disk / "damaged" / "key").write_bytes(bytes(48))
    for target, folder, words in [
        (program, disk / "file", "Not a directory"),
        (program, disk / "no" / "parent", "No such file"),
        (program, disk / "damaged", "key is damaged"),
        (program, disk / ("x" * 900), "too long"),
        (plain, disk / "store", "shim"),
    ]:
        assert words in suspend(world, target, folder, status=1).stderr
        assert Op.ACTION not in {command[0] for command in world.commands(target.pid)}


def test_rm_spares_what_is_suspended_and_frees_the_rest(world, disk):
    kept, resumed, killed = (started(world, 1, kind) for kind in ("bf16", "random", "fp16"))
    suspend(world, kept, disk)
    needed, name = chunk_names(disk), store.status(kept.pid).image
    for program in (resumed, killed):
        suspend(world, program, disk)
    resume(world, resumed)
    killed.popen.kill()
    killed.popen.wait()
    with pytest.raises(ckptscope.Refused, match=f"Process {kept.pid} needs"):
        Store(disk).remove(name)
    assert "--exited" in world.ckptscope("snapshot", "rm", "--store", disk).stderr
    assert len(chunk_names(disk)) == 6
    assert Store(disk).remove(exited=True) > 4 * MIB and chunk_names(disk) == needed
    resume(world, kept)
    assert kept.intact()


def test_a_writer_waits_for_a_sweep_and_a_sweep_for_a_writer(world, disk):
    program = started(world, 1, store=disk)
    with open(disk / "lock", "w") as lock, ThreadPoolExecutor() as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        writing = pool.submit(program.do, "lock", "checkpoint")
        with pytest.raises(TimeoutError):
            writing.result(0.3)
        assert not (disk / "key").exists()
        fcntl.flock(lock, fcntl.LOCK_SH)
        writing.result()
        with pytest.raises(ckptscope.Busy):
            Store(disk).remove(wait=0)


def test_writers_readers_and_sweeps_share_a_store(world, disk):
    programs = [started(world, direct, "bf16", store=disk / "store") for direct in (0, 1, 0, 1)]
    over, freed = threading.Event(), []

    def sweep():
        while not over.wait(0.002):
            with suppress(ckptscope.Busy, FileNotFoundError):
                freed.append(
                    (disk / "store" / "key").stat() and Store(disk / "store").remove(wait=0)
                )
        freed.append(Store(disk / "store").remove())

    with ThreadPoolExecutor(5) as pool:
        sweeping = pool.submit(sweep)
        try:
            [*pool.map(lambda program: [program.cycle() for _ in range(4)], programs)]
        finally:
            over.set()
        sweeping.result()
    assert sum(freed) > 0 and chunk_names(disk / "store") == []
