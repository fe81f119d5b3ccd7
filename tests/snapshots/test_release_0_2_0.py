"""What release 0.2.0 stores is opened by today's code. Its snapshots carry its shim."""

import json
import shutil
import subprocess

import pytest

import ckptscope
from ckptscope import Store
from ckptscope.checkpoint.host import procfs
from support import released
from support.snapshots import SERVER, free_port, get, needs_criu
from support.standin import TARGET, Target, wait_for


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    return folder, released.build(folder)


@pytest.fixture
def old(built, world):
    """Runs a command of the release. `old.command` starts one, and `old.shim` is its shim."""

    def run(*words):
        done = world.run([*run.command, *words])
        assert done.returncode == 0, done.stderr
        return done.stdout

    run.command, run.shim = built[1], built[0] / "src" / "ckptscope" / "libckptscope.so"
    return run


@pytest.fixture
def upgrade(old, disk):
    """Takes the release's shim away, as an upgrade does."""
    yield lambda: shutil.move(old.shim, disk / "shim")
    if not old.shim.exists():
        shutil.move(disk / "shim", old.shim)


@needs_criu
@pytest.mark.parametrize("flags", [[], ["--direct"]], ids=["staging", "direct"])
def test_its_snapshot_starts_cycles_and_is_saved_again(world, snapshot, disk, old, upgrade, flags):
    port, world.env["XDG_STATE_HOME"] = free_port(), str(disk / "state")
    command = [*old.command, "run", *flags, "--", "env", "-u", "PYTHONPATH", *SERVER, port]
    server = world.popen(command, stderr=subprocess.DEVNULL)
    answer = wait_for(lambda: get(port))
    old("snapshot", "save", "a", "-p", server.pid, "--stop", "--store", snapshot.path)
    server.wait(30)
    upgrade()

    (listed,) = snapshot("list")["snapshots"]
    assert listed["accelerated"] and not listed["mismatch"] and not snapshot("verify")["problems"]
    pid = snapshot.start("a")["pid"]
    (shim,) = {each.path for each in procfs.mappings(pid) if "libckptscope" in each.path}
    assert shim.startswith(str(disk / "state")) and get(port) == answer
    for how in ([], ["--store", snapshot.path], *[["--keep-context"]] * len(flags)):
        world.ckptscope("suspend", "-p", pid, *how)
        status = ckptscope.Process(pid).status()
        assert not flags or status.direct.away_bytes >= 8 << 20
        assert len(Store(snapshot.path).pins()) == ("--store" in how)
        world.ckptscope("resume", "-p", pid)
        assert get(port) == answer
    if pid != server.pid:
        pytest.skip("another process took its pid, so it is in a namespace")
    assert snapshot("save", "b", "-p", pid, "--stop")["accelerated"]
    snapshot("rm", "a")
    shutil.rmtree(disk / "state")
    snapshot.start("b")
    assert get(port) == answer


def test_a_process_that_it_suspended_to_a_store_is_kept_and_resumed(world, disk, old):
    target = Target(world.popen([*old.command, "run", "--direct", "--", *TARGET, 8]))
    old("suspend", "-p", target.pid, "--store", disk)
    store = Store(disk)
    assert [pin.state for pin in store.pins()] == ["in use"]
    assert store.verify() == [] and store.remove(exited=True) == 0
    world.ckptscope("resume", "-p", target.pid)
    assert target.intact() and store.remove() >= 8 << 20


@pytest.mark.parametrize("flags", [[], ["--direct"]], ids=["staging", "direct"])
def test_its_capture_and_its_saved_image_read_as_they_did(world, disk, old, flags):
    capture, image, text = disk / "a.ckpt", disk / "a.img", b"made by 0.2.0"
    tracing = world.popen([*old.command, "trace", *flags, "-o", capture, "--", *TARGET, 8])
    target = Target(tracing)
    target.ask(f"call('cuMemcpyHtoD_v2', ctypes.c_void_p(min(blocks) + 99), {text}, 13)")
    old("suspend", "-p", target.pid)
    old("image", "save", "-p", target.pid, "-o", image)
    old("resume", "-p", target.pid)
    assert target.finish() == 0

    find = ["image", "find", image, "--type", "hex", "--json", "--value", text.hex()]
    found = json.loads(world.ckptscope(*find).stdout)
    assert len(found["matches"]) == 1 and found == json.loads(old(*find))
    histogram = ["hist", capture, "--json"]
    assert json.loads(world.ckptscope(*histogram).stdout) == json.loads(old(*histogram))
    phases = ckptscope.open(capture).phases["name"]
    assert list(phases) == ["lock", "checkpoint", "restore", "unlock"]
