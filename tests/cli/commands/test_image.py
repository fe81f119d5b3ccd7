"""`image`, on processes of the stand-in driver."""

import json
import os
import pty
import stat
import struct
import sys

import pytest

from ckptscope.errors import Error
from ckptscope.image.live import LiveImage
from ckptscope.image.saved import save
from support import cubin
from support.counter import edit_the_counter
from support.standin import CKPTSCOPE, MIB, ROOT

MARK = "c0ffee0123456789"


def image(world, *arguments, **options):
    return json.loads(world.ckptscope("image", *arguments, "--json", **options).stdout)


def checkpointed(world, *under, prepare="0"):
    target = world.start(*under, mib=8)
    target.ask(f"call('cuMemcpyHtoD_v2', ctypes.c_void_p(min(blocks)), bytes.fromhex('{MARK}'), 8)")
    target.ask(prepare)
    world.ckptscope("toggle", "--pid", target.pid)
    return target


@pytest.mark.parametrize(("under", "bounds"), [(["run"], "shim"), ([], "driver")])
def test_the_counter_is_found_and_edited(world, under, bounds):
    kernels = cubin.cubin(increment=cubin.code(1), spin=cubin.code(2))
    (world.folder / "cubin").write_bytes(kernels)
    prefix = [*CKPTSCOPE, *under, "--"] if under else []
    program = world.popen(
        [*prefix, sys.executable, ROOT / "notebooks/counter.py"], cwd=world.folder
    )

    def ckptscope(*arguments):
        return world.ckptscope(*arguments).stdout

    assert edit_the_counter(ckptscope, program, world.folder / "counter.cubin") == bounds


def test_a_saved_image_is_sparse_private_and_reads_like_the_live_one(world, tmp_path):
    target, saved = checkpointed(world, "run"), tmp_path / "saved.img"
    found = image(world, "save", "--pid", target.pid, "-o", saved)
    assert found["stored_bytes"] < found["bytes"] - 4 * MIB  # the stand-in's context is zeros
    assert saved.stat().st_blocks * 512 < found["bytes"] - 3 * MIB
    assert stat.S_IMODE(saved.stat().st_mode) == 0o600
    live = image(world, "map", "--pid", target.pid)
    assert live["pages"]["dense"] >= 8 * MIB // 4096 and live["pages"]["code"] == 0
    assert image(world, "map", saved, "--plot", tmp_path / "map.png") == live
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")
    (match,) = image(world, "find", saved, "--type", "hex", "--value", MARK)["matches"]
    read = world.ckptscope("image", "read", saved, "--offset", match["offset"], "--type", "u64")
    assert int(read.stdout) == struct.unpack("<Q", bytes.fromhex(MARK))[0]
    assert "not there" in world.ckptscope("image", "find", saved, "--value", 7**11, status=1).stderr
    world.ckptscope("toggle", "--pid", target.pid)
    assert target.ask("check()") == "1"  # the mark, and nothing else


def test_write_refuses_outside_the_image_and_outside_a_checkpoint(world):
    target = world.start("run", mib=2)
    write = ["image", "write", "--pid", target.pid, "--value", 1, "--force", "--offset"]
    assert "is running" in world.ckptscope(*write, 0, status=1).stderr
    world.ckptscope("toggle", "--pid", target.pid)
    length = image(world, "read", "--pid", target.pid, "--offset", 0)["bytes"]
    assert "not inside the image" in world.ckptscope(*write, length - 3, status=1).stderr
    assert "fits in u8" in world.ckptscope(*write, 0, "--type=u8", "--value=256", status=2).stderr
    world.ckptscope("toggle", "--pid", target.pid)
    assert target.intact()


def test_the_programs_own_larger_memory_is_not_taken_for_the_image(world):
    target = checkpointed(world, prepare="len(own := b'x' * (80 << 20))")
    found = image(world, "find", "--pid", target.pid, "--type", "hex", "--value", MARK)
    assert found["bounds"] == "driver" and 12 * MIB < found["bytes"] < 13 * MIB
    assert len(found["matches"]) == 1


def test_write_refuses_where_the_bounds_are_an_estimate(world):
    """An object of Python's mmap holds an address and an odd length, just as the driver does."""
    twin = "(own := __import__('mmap').mmap(-1, 3000001, 0x22)).write(b'x' * 3000001)"
    target = checkpointed(world, prepare=twin)
    done = world.ckptscope("image", "map", "--pid", target.pid)
    assert "an estimate" in done.stderr and "an estimate" in done.stdout
    found = image(world, "find", "--pid", target.pid, "--type", "hex", "--value", MARK)
    write = ["write", "--pid", target.pid, "--offset", found["matches"][0]["offset"], "--value=-1"]
    assert "Nothing was changed" in world.ckptscope("image", *write, status=1).stderr
    assert image(world, *write, "--force")["old"] == [0x01EEFFC0]


def test_a_restore_in_the_middle_is_an_error_and_saves_nothing(world, tmp_path):
    target = checkpointed(world, "run")
    with LiveImage(target.pid) as live:
        world.ckptscope("toggle", "--pid", target.pid)
        with pytest.raises(Error, match="went away"):
            save(live, tmp_path / "saved.img")
        with pytest.raises(Error, match="went away"):
            live.write(0, b"x")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("options", [["--skip-zeros"], ["--max-ram", "64MiB", "--spill"]])
def test_an_edit_reaches_the_gpu_from_a_sparse_or_spilled_image(world, tmp_path, options):
    target = world.start("run", *options, *[tmp_path] * ("--spill" in options), mib=1)
    target.ask("call('cuMemAlloc_v2', ctypes.byref(p := ctypes.c_void_p()), 80 << 20)")
    world.ckptscope("toggle", "--pid", target.pid)
    image(world, "write", "--pid", target.pid, "--offset", 80 * MIB, "--value", 7, "--type", "u8")
    world.ckptscope("toggle", "--pid", target.pid)
    assert target.ask("ctypes.string_at(p, 80 << 20).strip(bytes(1))") == repr(b"\7")


def test_a_terminal_gets_a_progress_bar(world):
    target, (ours, theirs) = checkpointed(world), pty.openpty()
    command = [*CKPTSCOPE, "image", "map", "--pid", target.pid]
    assert world.popen(command, env={"TERM": "xterm"}, stderr=theirs).wait() == 0
    assert b"Classifying" in os.read(ours, 1 << 16)
    os.close(ours), os.close(theirs)


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["map"], 2, "either --pid"),
        (["map", __file__], 1, "not a saved image"),
        (["map", "missing.img"], 1, "missing"),
        (["find", __file__, "--kernel", "k"], 2, "go together"),
        (["find", __file__, "--kernel", "k", "--binary", __file__], 1, "no cubin"),
        (["read", __file__, "--offset=-1"], 2, "not an offset"),
    ],
)
def test_bad_input_is_explained(world, arguments, status, said):
    assert said in world.ckptscope("image", *arguments, status=status).stderr
