import ctypes
import json
import os
import signal

from ckptscope.checkpoint.doctor import holdings, machine
from ckptscope.checkpoint.host import procfs
from support.operating import actions, states


def doctor(world, *arguments, status=0, **options):
    """The level and detail of each check's last finding."""
    done = world.ckptscope("doctor", "--json", *arguments, status=status, **options)
    findings = json.loads(done.stdout)
    assert all(bool(f["remedy"]) == (f["level"] != "ok") for f in findings)
    return {f["check"]: f"{f['level']}: {f['detail']}" for f in findings}


def test_the_machine(world):
    assert doctor(world)["protocol"].startswith("ok")
    world.faults("bad-setup")
    world.set("version", "595.45.04")

    def hobble():
        ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # PR_SET_THP_DISABLE
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    found = doctor(world, preexec_fn=hobble)
    assert "has PCIe 4.0 x8, and could do PCIe 5.0 x16" in found["link"]
    assert found["protocol"].startswith("unknown") and found["cores"].startswith("warning: 1 ")
    assert all(found[check].startswith("warning") for check in ("persistence", "mig", "huge-pages"))
    world.set("version", "550.54")
    assert "-> Upgrade to 570" in world.ckptscope("doctor", status=1).stdout
    if not os.path.exists("/proc/driver/nvidia"):
        world.faults("no-nvml")
        assert "No NVIDIA driver" in doctor(world, status=1)["driver"]


def test_a_process_through_its_states(world):
    world.set("capacity", 1 << 30)
    target = world.start("run", mib=4)
    assert states(target) == ["running"]
    found = doctor(world, "--pid", target.pid)
    assert all(found[check].startswith("ok") for check in ("accelerator", "host-memory", "criu"))
    assert "An estimate for 8.3 MiB" in found["times"] and actions(world, target) == []
    world.ckptscope("toggle", "--pid", target.pid)
    assert doctor(world, "--pid", target.pid)["left-open"].startswith("ok")
    world.set("capacity", 1 << 20)
    assert "1.0 MiB is free" in doctor(world, "--pid", target.pid, status=1)["gpu-memory"]
    os.kill(target.pid, signal.SIGKILL)
    target.popen.wait()
    world.ckptscope("doctor", "--pid", target.pid, status=1)
    assert "not a CUDA" in doctor(world, "--pid", world.popen(["cat"]).pid, status=1)["process"]


def test_a_live_capture_would_stop_criu(world, tmp_path):
    target = world.start("trace", "-o", tmp_path / "live.ckpt", mib=4)
    assert "live capture" in doctor(world, "--pid", target.pid)["criu"]


def test_what_a_process_holds(monkeypatch):
    descriptors = {3: "/dev/nvidiactl", 4: "/dev/null", 5: "/dev/infiniband/uverbs0"}
    maps = [
        procfs.Mapping(0, 64 << 20, "rw-s", "/dev/nvidia-uvm"),
        procfs.Mapping(0, 4096, "rw-s", "/dev/shm/cuda.shm.0.1a.1"),
    ]
    monkeypatch.setattr(procfs, "descriptors", lambda _: descriptors)
    monkeypatch.setattr(procfs, "mappings", lambda _: maps)
    found = {f.check: f.detail for f in holdings.examine(os.getpid(), "checkpointed", 1, None)}
    assert "holds 3 (/dev/nvidiactl), a mapping of /dev/nvidia-uvm." in found["left-open"]
    assert "64.0 MiB" in found["managed-memory"] and "cuda.shm" in found["shared-memory"]
    assert "5 (/dev/infiniband/uverbs0)" in found["criu"]


def test_ptrace_rules_and_a_mismatched_driver(monkeypatch):
    files = {"ptrace_scope": "1\n", "version": "NVRM version: x86_64  580.65.06  Release"}
    monkeypatch.setattr(procfs, "read", lambda path: files.get(os.path.basename(path), ""))
    monkeypatch.setattr(machine.nvml, "driver_version", lambda: None)
    found = {f.check: f.detail for f in machine.examine(os.getpid(), [], {})}
    assert "ptrace_scope is 1" in found["ptrace"]
    assert "580.65.06, but NVML does not start" in found["driver"]
