"""The shim under limits of memory, disk and address space."""

import ctypes
import mmap
import random
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from ckptscope.checkpoint.driver.protocol import Action, Op
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel, orders, preload
from ckptscope.checkpoint.shim.prepare import await_background
from ckptscope.errors import UsageError
from ckptscope.text import parse_size
from support.guard import refusal, send, toggle
from support.standin import MIB, ROOT, TARGET, Target, compile_c

GIB = 1024 * MIB
SPELLINGS = {
    "8Gi": 8 * GIB,
    "512Mi": 512 * MIB,
    "64MiB": 64 * MIB,
    " 1.5 gib ": 3 * GIB // 2,
    "4.35MB": 4_350_000,
    **dict.fromkeys(("129e6", "1_000", "+1G"), 0),
    ".5T": 512 * GIB,
    "7B": 7,
    **dict.fromkeys(("", "Gi", "8i", "8GiBB", "-1G", "1.2.3", "nan", "1e", "9999999T", "8 G i"), 0),
}

# The stand-in reads all of a new buffer to see that it is zeros, which would fill the page cache.
SHORT_MEMCMP = """
int memcmp(const void *first, const void *second, unsigned long length) {
    const unsigned char *a = first, *b = second;
    for (unsigned long i = 0; i < length && i < 1 << 20; i++)
        if (a[i] != b[i]) return a[i] - b[i];
    return 0;
}
"""


def start(world, mib, mounts=None, **settings):
    """A target that has the shim by its variables alone, and mounts of its own if any are given."""
    env = {f"CKPTSCOPE_{name}": str(value) for name, value in settings.items()}
    env["LD_PRELOAD"] = f"{preload.library()}:{world.env['LD_PRELOAD']}"
    if not mounts:
        return Target(world.popen([*TARGET, mib], env=env))
    inside = ["unshare", "--map-root-user", "--mount", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    popen = world.popen([*inside, *TARGET, mib], env=env, stderr=subprocess.PIPE)
    try:
        return Target(popen)
    except ValueError:
        trouble = popen.stderr.read()
        assert trouble.startswith(("unshare:", "mount:")), trouble
        pytest.skip(f"needs to mount in a user namespace: {trouble}")


def spill_files(pid):
    return [
        Path(f"/proc/{pid}/fd/{fd}")
        for fd, to in procfs.descriptors(pid).items()
        if to.endswith("(deleted)") and "/#" in to and fd > 2
    ]


def test_c_and_python_read_every_size_alike(tmp_path):
    sources = ("-shared", "-fPIC", f"-I{ROOT / 'shims'}", ROOT / "shims/base/settings.c")
    shim = ctypes.CDLL(str(compile_c(tmp_path / "settings.so", *sources)))

    def both(text):
        in_c = ctypes.c_uint64()
        shim.parse_size(text.encode(), ctypes.byref(in_c))
        try:
            return parse_size(text), in_c.value
        except UsageError:
            return 0, in_c.value

    for text, size in SPELLINGS.items():
        assert both(text) == (size, size), text
    rng, read = random.Random(1), 0
    numbers = [*"0159._", "37", "1024", "e3"]
    units = ["", "", " ", *"KmGtBi", "Gi", "MiB", "kb"]
    for _ in range(5000):
        text = "".join(rng.choices(numbers, k=rng.randint(1, 4)) + rng.choices(units, k=2))
        in_python, in_c = both(text)
        assert in_python == in_c, text
        read += in_c > 0
    assert read > 500


def test_the_memory_limit_may_have_a_unit(world, disk):
    status = channel.ask(start(world, 1, MAX_RAM="64MiB", SPILL=disk).pid)
    assert (status.ram_limit, status.invalid_setting) == (64 * MIB, "")


def test_a_kept_buffer_is_not_counted_on_top_of_available_memory(world, tmp_path):
    meminfo = tmp_path / "meminfo"
    meminfo.write_text(f"MemAvailable: {100 * 1024} kB\n")
    target = start(world, 1, f"mount --bind {meminfo} /proc/meminfo")

    def prepare(mib):
        return refusal(target, orders.prepare(mib * MIB))

    assert prepare(80) is None
    await_background(target.pid)
    # The kernel's figure stays as it is, since those pages are its own to take back.
    assert procfs.numbers(f"/proc/{target.pid}/smaps_rollup")["LazyFree"] > 70 * 1024
    assert "not enough" in prepare(160)
    assert prepare(96) is None


def test_an_image_that_is_all_spilled_leaves_no_work_behind(world, disk, tmp_path):
    (meminfo := tmp_path / "meminfo").write_text("MemAvailable: 61440 kB\n")
    target = start(world, 80, f"mount --bind {meminfo} /proc/meminfo", MAX_RAM="64Mi", SPILL=disk)
    toggle(target)
    status = channel.ask(target.pid)
    assert status.outcomes["checkpoint"].spilled_bytes >= status.staging_bytes and not status.busy
    assert toggle(target) == (0, "running") and target.intact()


def test_spill_space_is_held_from_the_order_to_the_checkpoint_or_the_unlock(world, disk):
    target = start(world, 80, MAX_RAM="64Mi", SPILL=disk)

    def reserve(mib):
        return refusal(target, orders.reserve_spill(mib * MIB))

    def act(action):
        assert send(target, Op.ACTION, action)[0] == 0

    assert "not locked" in reserve(90)
    act(Action.LOCK)
    assert reserve(60) is None and not spill_files(target.pid)
    assert "could not be reserved" in reserve(1 << 30) and not spill_files(target.pid)
    assert reserve(90) is None and spill_files(target.pid)
    act(Action.UNLOCK)
    assert not spill_files(target.pid)

    for estimate in (70, 120):
        act(Action.LOCK)
        assert reserve(estimate) is None
        (file,) = spill_files(target.pid)
        reserved = file.stat()
        assert reserved.st_blocks * 512 >= (estimate - 64) * MIB
        act(Action.CHECKPOINT)
        spilled = channel.ask(target.pid).outcomes["checkpoint"].spilled_bytes
        assert spill_files(target.pid) == [file]
        assert (file.stat().st_ino, file.stat().st_size) == (reserved.st_ino, spilled)
        assert toggle(target) == (0, "running") and target.intact()

    resource.prlimit(target.pid, resource.RLIMIT_FSIZE, (MIB, MIB))
    act(Action.LOCK)
    assert "file size limit" in reserve(90)


def cached_bytes(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as view:
        pages = ctypes.create_string_buffer(-(-len(view) // mmap.PAGESIZE))
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(view)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(view)), pages) == 0
    return sum(byte & 1 for byte in pages.raw) * mmap.PAGESIZE


def overlay(folder, options=""):
    layers = ",".join(f"{name}dir={folder}/{name}" for name in ("lower", "upper", "work"))
    return (
        f"(cd {folder} && mkdir lower upper work merged) && "
        f"mount -t overlay overlay -o {layers}{options} {folder}/merged"
    )


@pytest.mark.parametrize("options", ["", ",volatile"])
def test_the_limit_holds_on_an_overlay(world, disk, tmp_path, options):
    (tmp_path / "memcmp.c").write_text(SHORT_MEMCMP)
    flags = ("-shared", "-fPIC", "-fno-builtin", tmp_path / "memcmp.c")
    world.env["LD_PRELOAD"] += f":{compile_c(tmp_path / 'memcmp.so', *flags)}"
    target = start(world, 160, overlay(disk, options), MAX_RAM="64Mi", SPILL=disk / "merged")
    seen = []
    with ThreadPoolExecutor() as pool:
        toggled = pool.submit(toggle, target)
        while not toggled.done():
            with suppress(OSError, ValueError):  # the file is not there yet, or still empty
                seen += map(cached_bytes, spill_files(target.pid))
            time.sleep(0.002)
    assert toggled.result() == (0, "checkpointed")
    (file,) = spill_files(target.pid)
    # A count that is interrupted can see the window of 32 MiB in two places.
    assert file.stat().st_size > 140 * MIB and max([*seen, cached_bytes(file)]) <= 96 * MIB
    assert toggle(target) == (0, "running") and target.intact()


def test_an_overlay_over_memory_takes_no_spill(world, disk):
    mounts = f"mount -t tmpfs tmpfs {disk} && {overlay(disk)}"
    target = start(world, 80, mounts, MAX_RAM="64Mi", SPILL=disk / "merged")
    toggle(target)
    assert "in memory" in channel.ask(target.pid).outcomes["checkpoint"].why_not_spilled


def test_a_child_forked_while_checkpointed_does_not_keep_the_spill_file(world, disk):
    target = start(world, 80, MAX_RAM="64Mi", SPILL=disk)
    toggle(target)
    holds_it = f"{str(disk)!r} in open('/proc/self/maps').read()"
    assert target.ask(f"{holds_it}, in_child(lambda: {holds_it})") == "(True, 0)"
    (file,) = spill_files(target.pid)
    assert target.ask(f"in_child(lambda: os.path.exists('/proc/self/fd/{file.name}'))") == "0"
    assert toggle(target) == (0, "running") and target.intact()


def test_the_recorder_leaves_a_program_its_address_space(world, tmp_path):
    target = start(world, 1, RECORD=tmp_path)
    target.ask("cuda.standin_controls(20000)")
    (segment,) = tmp_path.glob("*.segment")
    views = [m for m in procfs.mappings(target.pid) if m.path == str(segment)]
    assert sum(m.end - m.start for m in views) <= 4 * segment.stat().st_size > 32 * MIB
    resource.prlimit(target.pid, resource.RLIMIT_AS, (5 * GIB, 5 * GIB))
    assert target.ask("len(__import__('mmap').mmap(-1, 4500 << 20, 2, 0)) >> 20") == "4500"


def test_a_program_that_needs_most_of_its_address_space_can_be_traced(world, tmp_path):
    code = "import ctypes, mmap; ctypes.CDLL('libcuda.so.1').cuInit(0)\n"
    code += "mmap.mmap(-1, 7 << 30, mmap.MAP_PRIVATE, prot=0)"

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (8 * GIB, 8 * GIB))

    command = ("trace", "-o", tmp_path / "limited.ckpt", "--", sys.executable, "-c", code)
    world.ckptscope(*command, preexec_fn=limit)


@pytest.mark.parametrize(("ours", "drivers"), [(32, 2), (2, 220)], ids=["ours", "the driver's"])
def test_the_direct_path_stays_on_the_gpu_if_either_part_would_not_fit(
    world, tmp_path, ours, drivers
):
    meminfo = tmp_path / "meminfo"
    meminfo.write_text(f"MemAvailable: {(193 if ours > drivers else 200) * 1024} kB\n")
    target = start(world, ours, f"mount --bind {meminfo} /proc/meminfo", DIRECT=1)
    channel.ask(target.pid, *orders.settings({"CKPTSCOPE_DIRECT": "0"}))
    target.ask(f"allocate({drivers * MIB})")
    channel.ask(target.pid, *orders.settings({"CKPTSCOPE_DIRECT": "1"}))
    assert toggle(target) == (2, "running") and target.intact()
    why_not = channel.ask(target.pid).direct.outcomes["checkpoint"].why_not
    assert ("the image" if ours > drivers else "the driver's part") in why_not
