"""Other clients, killed clients, reused pids, namespaces and backends."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptscope import Process, Unreachable
from ckptscope.checkpoint.driver import backends, verdicts
from ckptscope.checkpoint.host import procfs
from support.operating import (
    GPU0,
    UTILITY,
    actions,
    leave_after_connecting,
    needs_namespaces,
    states,
)
from support.standin import CKPTSCOPE, TARGET, Target, wait_for


def test_many_clients_at_once_and_after_one_that_left_early(world):
    target = world.start(mib=4)
    before = len(procfs.descriptors(target.pid))
    for leaked in (0, 4):
        with ThreadPoolExecutor(6) as pool:
            assert set(pool.map(lambda _: states(target)[0], range(60))) == {"running"}
        wait_for(lambda: len(procfs.descriptors(target.pid)) == before + leaked)  # noqa: B023
        leave_after_connecting(target.pid)


def test_a_client_killed_during_a_checkpoint_is_finished_by_the_next(world):
    target = world.start(mib=4)
    world.faults("hold-checkpoint")
    client = world.popen([*CKPTSCOPE, "suspend", "--pid", target.pid])
    world.holding()
    client.kill()
    world.faults()
    assert "checkpointed" in world.ckptscope("suspend", "--pid", target.pid).stdout
    world.ckptscope("resume", "--pid", target.pid)
    assert target.intact()


def test_a_reused_pid_is_not_touched(world, monkeypatch):
    target = world.start(mib=4)
    process, stat = Process(target.pid), procfs.stat
    process.state()
    monkeypatch.setattr(procfs, "stat", lambda *ids: stat(*ids)._replace(started=1))
    with pytest.raises(Unreachable, match="has exited"):
        process.lock()
    assert actions(world, target) == []


@pytest.mark.parametrize("backend", ["pipe", "api"])
@pytest.mark.parametrize("end", ["timeout", "ctrl-c"])
def test_a_lock_that_lands_after_we_left_is_undone(world, backend, end):
    target = world.start(mib=4)
    world.faults("hold-lock")
    timeout = ["--timeout", 50] if end == "timeout" else []
    client = world.popen([*CKPTSCOPE, "lock", "--pid", target.pid, "--backend", backend, *timeout])
    world.holding()
    if not timeout:
        client.send_signal(signal.SIGINT)
    assert client.wait(20) == (1 if timeout else 130)
    world.faults()
    wait_for(lambda: actions(world, target) == ["lock", "unlock"])
    assert target.intact()


def test_a_target_in_another_pid_namespace(world):
    unshare = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("cannot make a pid namespace here")
    inner = Target(world.popen([*unshare, *TARGET, 4]))
    assert inner.pid == 1
    for command, state in (("suspend", "checkpointed"), ("resume", "running")):
        done = world.ckptscope(command, "--tree", "--pid", inner.popen.pid, "--json")
        assert [member["state"] for member in json.loads(done.stdout)] == [state]
    assert inner.intact()


@needs_namespaces
def test_a_younger_thread_with_a_lower_id_is_not_taken_for_the_service_thread(world):
    """The shim's workers start under its name. One that then ended looked like a death."""
    next_id = "/proc/sys/kernel/ns_last_pid"  # of the namespace that we make here
    unshare = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
    script = f'echo 500 > {next_id} && exec "$@"'
    target = Target(world.popen([*unshare, "sh", "-c", script, "sh", *TARGET, 1]))
    code = f"""
import threading
from pathlib import Path
from ckptscope.checkpoint.driver.service import find_service_thread
real = find_service_thread(1).tid
Path("{next_id}").write_text("1")
(worker := threading.Thread(target=threading.Event().wait, daemon=True)).start()
name = Path(f"/proc/1/task/{{real}}/comm").read_text().strip()
Path(f"/proc/1/task/{{worker.native_id}}/comm").write_text(name)
found = worker.native_id < real, find_service_thread(1).tid == real
"""
    assert target.ask(f"exec({code!r}, globals()) or found") == "(True, True)"


@pytest.fixture
def on_driver(world, standin_libraries, tmp_path, monkeypatch):
    """Start a target whose libcuda has that version in its name."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    world.env["XDG_STATE_HOME"] = str(tmp_path)

    def start(version):
        shutil.copy(standin_libraries / "libcuda.so.1", tmp_path / f"libcuda.so.{version}")
        (tmp_path / "libcuda.so.1").symlink_to(f"libcuda.so.{version}")
        return world.start("run", mib=4, env={"LD_LIBRARY_PATH": str(tmp_path)})

    return start


@pytest.mark.parametrize(
    ("version", "chosen"), [("580.65.06", "pipe"), ("590.48.01", "pipe"), ("595.45.04", "api")]
)
def test_the_backend_follows_the_driver_unless_a_verdict_says_otherwise(on_driver, version, chosen):
    pid = on_driver(version).pid
    assert backends.choose(pid) == chosen
    verdicts.remember(verdicts.build_id(pid), chosen == "api", version)
    assert backends.choose(pid) != chosen


def test_an_unknown_driver_is_driven_without_our_pipe_client(world, on_driver):
    target = on_driver("615.10")
    without_libcuda = {"LD_LIBRARY_PATH": os.devnull}
    if not os.path.exists("/dev/nvidiactl"):
        refused = world.ckptscope("state", "--pid", target.pid, status=1, env=without_libcuda)
        assert "checkpoint API" in refused.stderr
    assert world.run([UTILITY, "--toggle", "--pid", target.pid]).returncode == 0
    world.set("free", 1 << 20)
    assert "estimated" in world.ckptscope("resume", "--pid", target.pid, status=1).stderr
    world.set("free", 1 << 30)
    world.ckptscope("resume", "--pid", target.pid, "--device-map", f"{GPU0}={GPU0}")
    assert target.intact()
    forced = without_libcuda | {"CKPTSCOPE_BACKEND": "pipe"}
    assert world.ckptscope("state", "--pid", target.pid, env=forced).stdout == "running\n"
    wrong = world.ckptscope("state", "-p", target.pid, env={"CKPTSCOPE_BACKEND": "x"}, status=2)
    assert "not a backend" in wrong.stderr


def test_the_shim_gets_no_orders_on_a_pipe_that_we_do_not_know(world, on_driver, disk):
    target = on_driver("615.10")
    for option in (["--store", disk], ["--keep-context"]):
        said = world.ckptscope("suspend", "--pid", target.pid, *option, status=1).stderr
        assert "only by the pipe backend" in said
    assert actions(world, target) == [] and not [*disk.iterdir()]
