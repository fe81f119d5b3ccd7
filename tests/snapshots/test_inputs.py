"""A snapshot knows what its program read, and notices each way in which that can change."""

import os
import shutil
import sys

import pytest

from ckptscope import Refused
from ckptscope.checkpoint.shim import preload
from ckptscope.snapshots import inputs
from ckptscope.store import checksums
from ckptscope.store.progress import ignore
from support.standin import compile_c, wait_for

READ = "import engine; open('weights').read()"
IN_C = """
#include <fcntl.h>
#include <stdio.h>
int main(int count, char **words) {
    (void)words;
    return !fopen("a", "r") || openat(open("folder", O_RDONLY), "b", O_RDONLY) < 0 ||
           open("c", count - 1) < 0;
}
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name, text in {"v1": "old", "v2": "new", "engine.py": "VERSION = 1"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "weights").symlink_to("v1")
    return tmp_path


def started(world, command, **variables):
    command = [sys.executable, "-S", "-c", command] if isinstance(command, str) else command
    env = preload.environment({"PYTHONDONTWRITEBYTECODE": "", **variables}, base=world.env)
    watch = inputs.Watch(env, {"$FLAVOUR": "plain"})
    assert world.run(command, watch.environment).returncode == 0
    return watch


def saved(here, watch):
    """Return a function that says why that snapshot is stale."""
    found = inputs.decode(memoryview(watch.finish(ignore)), here)
    return lambda flavour="plain": found.why_stale({"$FLAVOUR": flavour}, ignore)


def repoint(here):
    (here / "weights").unlink()
    (here / "weights").symlink_to("v2")


def overwrite_in_disguise(here):
    before = (here / "v1").stat()

    def shows():  # file times are coarse
        (here / "v1").write_text("new")
        os.utime(here / "v1", ns=(before.st_atime_ns, before.st_mtime_ns))
        return (here / "v1").stat().st_ctime_ns != before.st_ctime_ns

    wait_for(shows)


CHANGES = {
    "repointed": (repoint, "weights has changed"),
    "same size and time": (overwrite_in_disguise, "weights has changed"),
    "removed": (lambda here: (here / "v1").unlink(), "weights is missing"),
    "code": (lambda here: (here / "engine.py").write_text("VERSION = 22"), "engine.py has"),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_makes_it_stale(world, here, kind):
    change, words = CHANGES[kind]
    started(world, READ)  # so that the next start opens only the bytecode
    why_stale = saved(here, started(world, READ))
    assert why_stale() is None and why_stale("spicy") == "$FLAVOUR changed."
    change(here)
    assert words in why_stale()


def test_bytecode_that_is_kept_elsewhere_stands_for_its_source(world, here):
    for _ in range(2):
        watch = started(world, READ, PYTHONPYCACHEPREFIX=str(here / "bytecode"))
    why_stale = saved(here, watch)
    shutil.rmtree(here / "bytecode")
    assert why_stale() is None
    (here / "engine.py").write_text("VERSION = 22")
    assert "engine.py" in why_stale()


@pytest.mark.parametrize("name", ["a", "folder/b", "c", "program"])
def test_a_program_in_c_is_followed_too(world, here, name):
    (here / "folder").mkdir()
    for file in ("a", "folder/b", "c"):
        (here / file).write_text("old")
    (here / "program.c").write_text(IN_C)
    program = compile_c(here / "program", "program.c", "-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2")
    why_stale = saved(here, started(world, [program]))
    (here / name).write_text("newer")
    assert f"{name} has 5 bytes" in why_stale()


def test_what_it_made_itself_does_not_count_but_what_it_updates_does(world, here):
    code = "import os; open('t', 'w').write('x'); os.rename('t', 'made'); open('made').read()"
    why_stale = saved(here, started(world, f"{code}; open('v2', 'r+').write('N')"))
    (here / "made").unlink()
    assert why_stale() is None
    (here / "v2").write_text("other")
    assert "v2" in why_stale()


def test_a_copy_with_the_same_content_is_read_once(world, here, monkeypatch):
    why_stale = saved(here, started(world, READ))
    os.replace(shutil.copy(here / "v1", here / "copy"), here / "v1")
    read, real = [], checksums._crc
    monkeypatch.setattr(checksums, "_SMALL", -1)
    monkeypatch.setattr(checksums, "_crc", lambda path, at: read.append(path) or real(path, at))
    assert [why_stale(), why_stale()] == [None, None] and read == [here / "weights"]
    overwrite_in_disguise(here)
    assert "weights has changed" in why_stale()


def test_no_snapshot_is_made_of_weights_that_changed_during_the_start(world, here):
    watch = started(world, READ)
    repoint(here)
    with pytest.raises(Refused, match="weights changed while"):
        watch.finish(ignore)


def test_no_snapshot_is_made_without_the_whole_list(world, here):
    watch = started(world, READ)
    os.unlink(watch.environment[inputs.VARIABLE])
    with pytest.raises(Refused, match="is lost"):
        watch.finish(ignore)
