"""Each way to fail gives a clear error and no hang."""

import os
import signal
import sys

import pytest

from ckptscope import DriverError, Process, Unreachable
from ckptscope.checkpoint.driver import results, service
from ckptscope.checkpoint.driver.pipe import Connection
from ckptscope.checkpoint.host import cgroups, procfs
from support import freezer
from support.operating import states
from support.standin import TARGET, wait_for

BACKENDS = pytest.mark.parametrize("backend", ["pipe", "api"])


def failure(world, *arguments, status=1):
    return world.ckptscope(*arguments, status=status).stderr


def test_no_such_pid(world):
    assert "no process 4194305" in failure(world, "state", "--pid", 4194305)
    assert "whole number" in failure(world, "lock", "--pid", "-1", status=2)


@BACKENDS
def test_a_launcher_is_told_from_its_cuda_children(world, backend):
    launcher = world.popen(["sh", "-c", '"$@"; true', "sh", *TARGET, 4])
    child = launcher.stdout.readline().strip()
    message = failure(world, "lock", "--pid", launcher.pid, "--backend", backend)
    assert "(sh) is not a CUDA process" in message and f"children that are: {child}." in message


def test_a_process_that_only_uses_nvml_and_has_a_hostile_name(world):
    code = (
        "import ctypes; ctypes.CDLL('libnvidia-ml.so.1'); "
        "ctypes.CDLL(None).prctl(15, b'\\33[2J) x'); print(flush=True); input()"
    )
    monitor = world.popen([sys.executable, "-c", code])
    monitor.stdout.readline()
    message = failure(world, "state", "--pid", monitor.pid)
    assert "only uses NVML" in message and "(\\x1b[2J) x)" in message


@pytest.mark.parametrize("backend", [None, "pipe"])
def test_no_permission(world, backend):
    target = world.start(mib=4)
    target.ask("ctypes.CDLL(None).prctl(4, 0)")  # not dumpable: closed even to its own user
    code = f"""
import os, ckptscope
process = ckptscope.Process({target.pid}, backend={backend!r})
if os.geteuid() == 0:
    os.setuid(65534)
    del os.environ["CKPTSCOPE_RUNTIME_DIR"]  # which is root's
try:
    process.lock()
except ckptscope.Unreachable as error:
    print(error)
"""
    done = world.run([sys.executable, "-c", code], check=True)
    assert "No permission" in done.stdout and "CAP_SYS_PTRACE" in done.stdout


@BACKENDS
def test_the_wrong_state(world, backend):
    target = world.start(mib=4)
    for action, needed in (("checkpoint", "locked"), ("restore", "checkpointed")):
        message = failure(world, action, "--pid", target.pid, "--backend", backend)
        assert f"must be {needed} (CUDA_ERROR_ILLEGAL_STATE, 401). It is running." in message
    assert target.intact()


@BACKENDS
@pytest.mark.parametrize("phase", ["checkpoint", "restore"])
def test_a_target_that_dies_mid_phase(world, backend, phase):
    target = world.start(mib=4)
    if phase == "restore":
        world.ckptscope("toggle", "--pid", target.pid)
    world.faults(f"die-{phase}")
    assert "died before" in failure(world, "toggle", "--pid", target.pid, "--backend", backend)


def test_every_result_has_a_name_a_cause_and_a_remedy(world):
    process = Process(world.start(mib=4).pid)
    world.faults("fail-lock")
    for number in [*results.MEANINGS, 12345]:
        world.set("result", number)
        with pytest.raises(DriverError) as caught:
            process.lock()
        meaning, message = results.MEANINGS.get(number), str(caught.value)
        assert (caught.value.result, caught.value.state) == (number, "running")
        assert (f"CUDA_ERROR_{meaning.name}" if meaning else "result 12345") in message
        assert "{" not in message and not message.endswith("It is running.")


@pytest.mark.parametrize(
    ("number", "name"), [(3, "failed"), (4, "checkpointing"), (5, "restoring"), (9, "unknown(9)")]
)
def test_rarer_states(world, number, name):
    target = world.start(mib=4)
    world.faults(f"state-{number}")
    assert states(target) == [name]
    assert f"It is {name}." in failure(world, "toggle", "--pid", target.pid)
    assert f"is {name}" in failure(world, "suspend", "--pid", target.pid, "--timeout", 300)


def test_a_service_thread_that_cannot_run(world, monkeypatch, tmp_path):
    target = world.start(mib=4)
    os.kill(target.pid, signal.SIGSTOP)
    tid = service.service_thread(target.pid).tid
    wait_for(lambda: procfs.stat(target.pid, tid).state == "T")
    assert "kill -CONT" in failure(world, "lock", "--pid", target.pid)
    os.kill(target.pid, signal.SIGCONT)

    with freezer.frozen(target.pid):
        assert f"debugger (pid {os.getpid()})" in failure(world, "lock", "--pid", target.pid)

    monkeypatch.setattr(cgroups, "folders", lambda *_: [tmp_path])
    (tmp_path / "cgroup.events").write_text("populated 1\nfrozen 1\n")
    with pytest.raises(Unreachable, match="frozen cgroup"):
        states(target)
    assert target.intact()


def test_a_service_thread_that_never_answers(world):
    target = world.start(mib=4)
    world.faults("hold-lock")
    world.popen([sys.executable, "-m", "ckptscope", "lock", "--pid", target.pid])
    world.holding()
    with pytest.raises(Unreachable, match="did not answer"):
        Connection(target.pid, patience_s=0.2)


def test_a_file_in_place_of_the_pipe_is_not_written_to(world, tmp_path):
    target, victim = world.start(mib=4), tmp_path / "victim"
    fd = service.service_thread(target.pid).write_fd
    target.ask(f"os.dup({fd}), os.dup2(os.open('{victim}', os.O_CREAT | os.O_RDWR), {fd})")
    assert "should be the driver's service pipe" in failure(world, "state", "--pid", target.pid)
    assert victim.read_bytes() == b""
