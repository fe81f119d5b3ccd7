"""Preflight, jobs and the backends on the real driver. These fill the card: run them alone."""

import ctypes
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptscope import Cancelled, DriverError, Process, Refused
from ckptscope.checkpoint.coordination import ledger
from ckptscope.checkpoint.driver import results, service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.host import nvml, procfs
from support.operating import UTILITY, leave_after_connecting, states
from support.standin import wait_for

pytestmark = pytest.mark.gpu


def timed(gpu, *arguments, **options):
    began = time.monotonic()
    done = gpu.ckptscope(*arguments, **options)
    print(f"{arguments[0]}: {time.monotonic() - began:.2f} s {done.stderr}")
    return done


def test_a_restore_onto_a_full_card_is_refused(gpu):
    target, hog = gpu.tenant(1024), gpu.tenant(2)
    timed(gpu, "toggle", "--pid", target.pid)
    hog.ask("fill_card()")
    assert "is free" in timed(gpu, "restore", "--pid", target.pid, status=1).stderr
    assert gpu.run([UTILITY, "--toggle", "--pid", target.pid]).returncode == 1
    hog.ask("release()")
    timed(gpu, "resume", "--pid", target.pid)
    assert target.intact()


def test_a_process_that_fills_the_card_is_never_stranded(gpu):
    target, hog = gpu.tenant(2), gpu.tenant(2)
    hog.ask("fill_card(256)")
    process, cycled = Process(target.pid), []
    for leave_mib in (0, 16, 32, 64):
        target.ask(f"release(), fill_card({leave_mib})")
        print(f"{nvml.gpus()[0].free_bytes / 2**20:.1f} MiB free:", end=" ")
        try:
            process.toggle()
        except Refused as error:
            print(error)
        else:
            print(process.toggle())
            cycled.append(leave_mib)
        assert process.state() == "running" and target.intact()
    assert 64 in cycled and 0 not in cycled


def test_a_tree_of_four_suspends_resumes_and_rolls_back(gpu):
    launcher = gpu.tenant(1024, 4)
    children = json.loads(launcher.ask("pids"))
    tree = ("--tree", "--pid", launcher.pid, "--json")

    def outcome(*arguments, status=0):
        report = json.loads(timed(gpu, *arguments, *tree, status=status).stdout)
        assert [member["pid"] for member in report] == children
        return {member["state"] for member in report}

    for extra in ((), ("--sequential",)):
        assert outcome("suspend", *extra) == {"checkpointed"}
        assert not nvml.gpus()[0].used_by.keys() & set(children)
        assert outcome("resume", *extra) == {"running"}
    for pid in children:
        phases = json.loads(gpu.ckptscope("status", "--pid", pid, "--json").stdout)["phases"]
        assert [phase["accelerated_bytes"] > 1 << 30 for phase in phases.values()] == [True] * 2

    launcher.ask("relay(2, 'spin(4)')")
    assert outcome("suspend", "--timeout", 1500, status=1) == {"running"}
    assert [Process(pid).state() for pid in children] == ["running"] * 4
    assert launcher.ask("[int(relay(i, 'check()')) for i in range(4)]") == "[0, 0, 0, 0]"


def test_the_api_backend_and_maps(gpu):
    target, uuid = gpu.tenant(64), nvml.gpus()[0].uuid
    api = ("--pid", target.pid, "--backend", "api")
    timed(gpu, "suspend", *api)
    assert "ILLEGAL_STATE" in timed(gpu, "unlock", *api, status=1).stderr
    with pytest.raises(Refused, match="not on this machine"):
        Process(target.pid).restore({uuid: "GPU-" + "1" * 32})
    timed(gpu, "resume", *api, "--device-map", f"{uuid}={uuid}")
    target.ask("spin(1.5)")
    assert "NOT_READY" in timed(gpu, "lock", *api, "--timeout", 100, status=1).stderr
    assert target.intact()


def test_many_clients_and_one_that_was_killed(gpu):
    target = gpu.tenant(2)
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: states(target)[0], range(200))) == {"running"}
    before = len(procfs.descriptors(target.pid))
    leave_after_connecting(target.pid)
    assert [Process(target.pid).toggle() for _ in range(2)] == ["checkpointed", "running"]
    assert target.intact()
    print("descriptors", before, len(procfs.descriptors(target.pid)))


def test_a_lock_that_we_left_is_undone(gpu):
    target = gpu.tenant(2)
    target.ask("spin(2)")
    threading.Timer(0.3, (cancel := threading.Event()).set).start()
    with pytest.raises(Cancelled):
        Process(target.pid).lock(cancel=cancel)
    wait_for(lambda: states(target) == ["running"], 10)
    time.sleep(0.5)
    assert states(target) == ["running"] and target.intact()
    with pytest.raises(DriverError):
        Client(target.pid).act(Action.UNLOCK)


def test_a_target_in_another_pid_namespace(gpu):
    inner = gpu.tenant(64, under=("unshare", "--pid", "--fork", "--mount-proc", "--kill-child"))
    tree = ("--tree", "--pid", inner.popen.pid)
    timed(gpu, "suspend", *tree)
    assert ledger.recall(Client(service.cuda_descendants(inner.popen.pid)[0]))["held"]
    timed(gpu, "resume", *tree)
    assert inner.intact()


def test_results_are_named_as_the_driver_names_them():
    cuda, name, text = ctypes.CDLL("libcuda.so.1"), ctypes.c_char_p(), ctypes.c_char_p()
    theirs = {}
    for number in results.MEANINGS:
        cuda.cuGetErrorName(number, ctypes.byref(name))
        cuda.cuGetErrorString(number, ctypes.byref(text))
        theirs[number] = name.value.decode(), text.value.decode()
    assert theirs == {n: (f"CUDA_ERROR_{m.name}", m.text) for n, m in results.MEANINGS.items()}
