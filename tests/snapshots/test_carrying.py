"""A snapshot starts where there is only the same installed software."""

import shutil

import pytest

from support.snapshots import Tied, get, needs_criu

pytestmark = needs_criu


@pytest.mark.parametrize("how", ["in this run", "in a known cache", "in a named cache"])
def test_what_it_compiled_is_carried(world, snapshot, disk, how):
    cache = disk / (".triton/cache" if "known" in how else "kernels")
    world.env["XDG_STATE_HOME"] = str(disk / "state")
    if "named" in how:
        world.env["TRITON_CACHE_DIR"] = str(cache)
    if "cache" in how:
        Tied(world, "compiling", cache)
    server = Tied(world, "compiling", cache)
    snapshot("save", "a", "-p", server.pid, "--stop")
    remote = f"file://{disk}/bucket"
    snapshot("push", "a", remote)
    for folder in (cache, snapshot.path):
        shutil.rmtree(folder)
    snapshot("pull", "a", remote)
    assert get(snapshot.beside("a", server)) == "intact 42" and not cache.exists()

    cache.mkdir()
    (cache / "kernel.so").write_text("what another machine compiled")
    assert get(snapshot.beside("a", server)) == "intact 42"
    assert (cache / "kernel.so").read_text() == "what another machine compiled"


@pytest.mark.parametrize("what", ["a log", "a socket", "a deleted file", "a file that it writes"])
def test_the_folders_of_what_it_made_are_made_again(world, snapshot, disk, what):
    server = Tied(world, "making", what, disk / "made")
    snapshot("save", "a", "-p", server.pid, "--stop")
    shutil.rmtree(disk / "made")
    assert get(snapshot.beside("a", server)) == "intact"


def test_a_working_folder_that_is_gone_is_named(world, snapshot, disk):
    server = Tied(world, "making", "its working folder", disk / "made")
    snapshot("save", "a", "-p", server.pid, "--stop")
    shutil.rmtree(disk / "made")
    done = world.ckptscope("snapshot", "start", "a", "--store", snapshot.path, status=1)
    assert f"{disk}/made/inner" in done.stderr and "Make that folder" in done.stderr


def test_weights_that_were_read_and_closed_are_not_needed(world, snapshot, disk):
    for name, text in {"weights": "old", "engine.py": "VERSION = 1"}.items():
        (disk / name).write_text(text)
    server = Tied(world, "loading", "weights", cwd=disk)
    snapshot("save", "a", "-p", server.pid, "--stop")
    (disk / "weights").unlink()
    assert get(snapshot.beside("a", server)) == "old 1 None"
