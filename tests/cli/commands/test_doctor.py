import ctypes
import json
import os
import shlex
import signal
from types import SimpleNamespace

from ckptscope import Process
from ckptscope.checkpoint.doctor import drivers, holdings, machine, room
from ckptscope.checkpoint.driver.results import MEANINGS
from ckptscope.checkpoint.host import cgroups, procfs
from ckptscope.checkpoint.shim import orders
from support.guard import guard_of, toggle
from support.operating import actions, states
from support.standin import TARGET, Target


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
    assert "unsupported" in found["mig"] and "cuda-checkpoint/issues/53" in found["known-fault"]
    assert found["driver"].startswith("warning: The kernel driver is 595.45.04 and libcuda is 580")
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
    descriptors = {3: "/dev/nvidiactl", 4: "/dev/null"}
    maps = [
        procfs.Mapping(0, 64 << 20, "rw-s", "/dev/nvidia-uvm"),
        procfs.Mapping(0, 4096, "rw-s", "/dev/shm/cuda.shm.0.1a.1"),
        procfs.Mapping(0, 4096, "r-xp", "/usr/lib/libcupti.so.13"),
    ]
    monkeypatch.setattr(procfs, "descriptors", lambda _: descriptors)
    monkeypatch.setattr(procfs, "mappings", lambda _: maps)
    findings = holdings.examine(os.getpid(), "checkpointed", 1, None, [os.getpid()])
    found = {f.check: f.detail for f in findings}
    assert "holds 3 (/dev/nvidiactl), a mapping of /dev/nvidia-uvm." in found["left-open"]
    assert "64.0 MiB" in found["managed-memory"] and "cuda.shm" in found["shared-memory"]
    assert "torch.profiler" in found["profiler"] and "torch.profiler" in MEANINGS[801].cause


def test_ptrace_rules_and_a_mismatched_driver(monkeypatch):
    files = {"ptrace_scope": "1\n", "version": "NVRM version: x86_64  580.65.06  Release"}
    monkeypatch.setattr(procfs, "read", lambda path: files.get(os.path.basename(path), ""))
    monkeypatch.setattr(machine.nvml, "driver_version", lambda: None)
    findings = (*drivers.examine(os.getpid(), 0), *machine.examine(os.getpid(), [], {}))
    found = {f.check: f.detail for f in findings}
    assert "ptrace_scope is 1" in found["ptrace"]
    assert "580.65.06, but NVML does not start" in found["driver"]


def test_a_newer_libcuda_is_named_beside_the_kernel_driver_and_decides_the_protocol(world):
    world.set("version", "570.211.01")
    target = world.start(mib=1)
    for found in (doctor(world), doctor(world, "--pid", target.pid)):
        assert found["driver"].startswith("ok: The kernel driver is 570.211.01 and libcuda is 580")
        assert found["protocol"].startswith("ok")
        assert "575.57.08" in found["visible-gpus"] and "800" in found["visible-gpus"]


def test_some_of_a_hosts_gpus_are_a_blocker_on_an_old_driver(monkeypatch, tmp_path):
    for address in ("0000:01:00.0", "0000:02:00.0"):
        (tmp_path / address).mkdir()
    monkeypatch.setattr(drivers, "HOST_GPUS", [f"{tmp_path}/*"])

    def levels(version, visible):
        monkeypatch.setattr(drivers.nvml, "driver_version", lambda: version)
        found = drivers.examine(1 << 30, visible)
        return [finding.level for finding in found if finding.check == "visible-gpus"]

    assert levels("575.51.03", 1) == ["blocker"]
    assert levels("575.51.03", 2) == levels("575.57.08", 1) == []


def test_a_process_on_mig_is_blocked(world):
    world.faults("bad-setup")
    assert doctor(world, "--pid", world.start(mib=1).pid, status=1)["mig"].startswith("blocker")


def test_a_ruined_process_is_a_blocker_whoever_ruined_it(world):
    target = world.start("run", mib=1)
    toggle(target)
    world.set("free", 0)
    guard_of(target, orders.FORCE_RESTORE)
    assert toggle(target)[0] == 2
    world.set("free", 1 << 30)
    found = doctor(world, "--pid", target.pid, status=1)
    assert found["process"].startswith("blocker") and "is failed" in found["process"]
    assert "gpu-memory" not in found


def test_the_guard_is_tried_out(world):
    target = world.start("run", mib=1)
    assert doctor(world, "--pid", target.pid)["guard"].startswith("ok")
    world.faults("rm-fails-80;")
    assert "NV01_DEVICE_0 failed" in doctor(world, "--pid", target.pid)["guard"]
    guard_of(target, orders.Order("CKPTSCOPE_GUARD", "0"))
    assert doctor(world, "--pid", target.pid)["guard"].startswith("warning: It is off")


def test_a_launcher_stands_for_all_its_workers(world):
    world.set("capacity", 1 << 30)
    worker = shlex.join([*TARGET, "8"])
    launcher = world.popen(["sh", "-c", f"exec 3<&0; {worker} <&3 & {worker} <&3 & wait"])
    workers = {Target(launcher).pid, Target(launcher).pid}
    world.ckptscope("suspend", "--tree", "--pid", launcher.pid)
    world.set("capacity", 70 << 20)  # enough for either
    done = world.ckptscope("doctor", "--pid", launcher.pid, "--json", status=1)
    findings = json.loads(done.stdout)
    assert {f["pid"] for f in findings if f["check"] == "process"} == workers
    (blocker,) = [f for f in findings if f["level"] == "blocker"]
    assert blocker["check"] == "gpu-memory" and "they need" in blocker["detail"]


def test_a_cgroup_that_cannot_be_seen_is_not_called_roomy(monkeypatch, tmp_path):
    (tmp_path / "pod").mkdir()
    for folder in (tmp_path, tmp_path / "pod"):
        (folder / "cgroup.procs").touch()
    monkeypatch.setattr(cgroups, "MOUNT", str(tmp_path))
    monkeypatch.setattr(room.hostroom, "check", lambda *_: None)
    monkeypatch.setattr(room.hostroom, "rooms", lambda _: {"this machine": 1 << 30})
    monkeypatch.setattr(room.needs, "held", lambda *_: {"GPU": 1 << 20})

    def level(theirs, ours):
        monkeypatch.setattr(procfs, "read", lambda path: f"0::{ours if 'self' in path else theirs}")
        return room._host_memory([SimpleNamespace(pid=7)], []).level

    assert level("/../engine", "/") == level("/pod/engine", "/pod/sidecar") == "unknown"
    assert level("/pod", "/") == level("/hidden/ours", "/hidden/ours") == "ok"


def test_a_parked_process_needs_room_for_what_is_away(world):
    target = world.start("run", mib=16, env={"CKPTSCOPE_DIRECT": "1"})
    assert "manages 16.0 MiB" in doctor(world, "--pid", target.pid)["direct"]
    Process(target.pid).lock()
    guard_of(target, orders.PARK)
    found = doctor(world, "--pid", target.pid)
    assert found["process"].startswith("warning") and "is parked" in found["process"]
    assert "16.0 MiB is away" in found["direct"] and found["gpu-memory"].startswith("ok")
    world.set("free", 1 << 20)
    assert "1.0 MiB is free" in doctor(world, "--pid", target.pid, status=1)["gpu-memory"]
