"""Real servers with the real shim, swapped on the stand-in GPU."""

import itertools
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

import pytest

from ckptscope import Job, Process, Store
from ckptscope.checkpoint.host import procfs
from support.gateway import MODEL_MIB, SERVER, is_gone, model, room_for
from support.standin import MIB, TARGET, wait_for


def cuda(**settings):
    return model(MODEL_MIB, **settings)


def real_states(gateway, names):
    return [Job([gateway.row(name)["pid"]], tree=True).state() for name in names]


def test_models_stay_while_they_fit_and_go_down_each_in_its_way(world, serve):
    room_for(world, 2)
    launcher = {"cmd": ["sh", "-c", '"$@"; true', "sh", *SERVER, str(MODEL_MIB)], "park": False}
    models = {"a": cuda(), "b": launcher, "c": cuda(swap="staging"), "d": cuda(swap="restart")}
    gateway = serve(models)
    for name in "abcd":
        gateway.chat(name)
    assert gateway.settled() == {"a": "parked", "b": "host", "c": "running", "d": "running"}
    assert real_states(gateway, "abc") == ["parked", "checkpointed", "running"]
    pids = [gateway.row(name)["pid"] for name in "abc"]
    for name in "ab":
        gateway.chat(name)
    assert gateway.settled() == {"a": "running", "b": "running", "c": "host", "d": "stopped"}
    gateway.chat("c")
    assert [gateway.row(name)["pid"] for name in "abc"] == pids
    (swap,) = gateway.events("swap", model="c", **{"from": "host"})
    assert 0 < swap["steps"]["restore"] < swap["seconds"] < swap["waited_s"]
    family = [member for pid in pids for member in (pid, *procfs.descendants(pid))]
    gateway.popen.terminate()
    assert gateway.popen.wait(60) == 0 and len(family) == 4 and all(map(is_gone, family))


def test_an_idle_model_leaves_the_gpu_and_a_full_host_sends_it_to_the_store(world, serve, disk):
    room_for(world, 2)
    gateway = serve({name: cuda(ttl=0.1) for name in "ab"}, host_ram="50MiB", store=str(disk))
    for name in "ab":
        gateway.chat(name)
        wait_for(lambda name=name: gateway.row(name)["state"] == "host")
    assert gateway.settled() == {"a": "store", "b": "host"}
    stored, in_ram = (procfs.memory_bytes(gateway.row(name)["pid"], "RssAnon") for name in "ab")
    assert stored < in_ram - MODEL_MIB * MIB / 2
    gateway.chat("a")
    assert gateway.events("swap", model="a", to="running")[-1]["from"] == "store"
    gateway.popen.terminate()
    assert gateway.popen.wait(60) == 0 and not Store(disk).pins()


def test_the_gateway_frees_its_own_dead_servers_images_and_nobody_elses(world, serve, disk):
    dumped = world.start("run", "--direct")  # as `criu dump` leaves it: stored, and then killed
    world.ckptscope("suspend", "--pid", dumped.pid, "--store", disk)
    dumped.popen.kill()
    dumped.popen.wait()
    foreign = Store(disk).pins()
    assert [pin.state for pin in foreign] == ["exited"]

    room_for(world, 2)
    gateway = serve({name: cuda(ttl=0.1) for name in "ab"}, host_ram="1MiB", store=str(disk))
    for name in "ab":
        gateway.chat(name)
    wait_for(lambda: gateway.settled() == {"a": "store", "b": "store"})
    orphan = gateway.row("a")["pid"]
    gateway.popen.kill()
    gateway.popen.wait()
    os.kill(orphan, 9)
    wait_for(lambda: is_gone(orphan))
    gateway.start()
    assert len(Store(disk).pins()) == 2
    gateway.popen.terminate()
    assert gateway.popen.wait(60) == 0
    assert Store(disk).pins() == foreign and not Store(disk).verify()


def test_a_store_in_the_environment_does_not_take_over_the_tiers(world, serve, disk):
    room_for(world, 1)
    gateway = serve({"a": cuda(ttl=0.1)}, env={"CKPTSCOPE_STORE": str(disk)})
    gateway.chat("a")
    wait_for(lambda: gateway.row("a")["state"] in ("host", "store"))
    assert gateway.settled() == {"a": "host"} and not os.listdir(disk)


def test_a_server_that_first_uses_cuda_for_a_request_is_swapped_too(world, serve):
    room_for(world, 1)
    world.set("used", f"{1 << 23} {MIB}")  # NVML has other pids, so it cannot tell us of that
    lazy = cuda(memory=f"{MODEL_MIB + 5}MiB", env={"LOAD": "late"})
    gateway = serve({"a": lazy, "b": lazy})
    gateway.chat("a")
    pid = gateway.row("a")["pid"]
    for name in "ba":
        gateway.chat(name)
    assert gateway.settled() == {"a": "running", "b": "parked"} and gateway.row("a")["pid"] == pid


@pytest.mark.parametrize(("faults", "tier"), [("", "parked"), ("host-pids", "host")])
def test_sizes_are_found_where_nvml_has_other_pids(world, serve, faults, tier):
    room_for(world, 1)
    world.set("used", f"{1 << 23} {MIB}")
    world.faults(faults)  # with this one, the shim cannot measure either
    gateway = serve({"a": cuda(), "b": cuda()})
    for name in "aba":
        gateway.chat(name)
    assert gateway.settled() == {"a": "running", "b": tier}
    assert MODEL_MIB <= gateway.row("a")["gpu_bytes"] / MIB < MODEL_MIB + 8


def test_a_ruined_server_is_replaced_and_its_request_is_served(world, serve):
    room_for(world, 1)
    gateway = serve({"a": cuda(ttl=0.1)})
    gateway.chat("a")
    wait_for(lambda: gateway.row("a")["state"] == "host")
    world.faults("fail-restore", pid=(pid := gateway.row("a")["pid"]))
    gateway.chat("a")
    assert is_gone(pid) and gateway.row("a")["pid"] != pid


def test_a_tree_that_lost_a_worker_while_it_was_suspended_is_restarted(world, serve):
    room_for(world, 1)
    worker = 'sleep 1000 | "$0" "$1" 1 >up & until [ -s up ]; do sleep 0.01; done'
    command = ["sh", "-c", f'{worker}; shift; "$@"', *TARGET, *SERVER, "4"]
    gateway = serve({"a": {"cmd": command, "ttl": 0.1, "cwd": str(world.folder)}})
    gateway.chat("a")
    wait_for(lambda: gateway.row("a")["state"] == "host")
    first, _ = Job([root := gateway.row("a")["pid"]], tree=True).pids
    os.kill(first, 9)
    wait_for(lambda: is_gone(first))
    gateway.chat("a")
    assert is_gone(root) and gateway.row("a")["pid"] != root


def test_a_server_that_will_not_lock_is_stopped_in_the_end(world, serve):
    room_for(world, 1)
    gateway = serve({"a": cuda(), "b": cuda()})
    gateway.chat("a")
    world.set("result", 1)
    world.faults("fail-lock", pid=gateway.row("a")["pid"])
    gateway.chat("b")
    assert gateway.settled() == {"a": "stopped", "b": "running"}


def test_the_next_gateway_adopts_or_clears_what_a_killed_one_left(world, serve):
    room_for(world, 2)
    models = {"parked": cuda(), "changed": cuda(), "locked": cuda(), "dropped": model(gpus=0)}
    gateway = serve(models)
    for name in models:
        gateway.chat(name)
    gateway.settled()
    pids = {name: gateway.row(name)["pid"] for name in models}
    gateway.popen.kill()
    gateway.popen.wait()
    Process(pids["locked"]).lock()
    del models["dropped"]
    gateway.configure(models | {"changed": cuda(env={"NEW": "1"})})
    gateway.start()
    assert gateway.settled() == {"parked": "parked", "changed": "stopped", "locked": "host"}
    assert is_gone(pids["changed"]) and is_gone(pids["dropped"])
    for name in ("parked", "locked"):
        gateway.chat(name)
        assert gateway.row(name)["pid"] == pids[name]


def test_swapping_under_load_while_a_server_and_the_gateway_are_killed(world, serve):
    room_for(world, 1)
    gateway = serve({"a": cuda(), "b": cuda(park=False), "c": cuda(swap="staging")}, turn=0.1)
    answered, failed, done = [], [], threading.Event()

    def client(names):
        for name in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(names)):
            try:
                body = {"model": name, "max_tokens": 1}
                with gateway.open("/v1/chat/completions", body) as response:
                    answer = json.load(response)
                answered.append(answer["choices"][0]["message"]["content"])
            except (OSError, HTTPException, KeyError):
                failed.append(name)
                done.wait(0.05)

    def await_swaps(count):
        target = len(gateway.events("swap", to="running")) + count
        wait_for(lambda: len(gateway.events("swap", to="running")) >= target, 60)

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client, names) for names in ("ab", "bc", "ca", "a")]
        try:
            await_swaps(9)
            assert not failed
            os.kill(gateway.row("b")["pid"], 9)
            await_swaps(5)
            assert set(failed) <= {"b"} and len(failed) <= 2
            pids = {name: gateway.row(name)["pid"] for name in "ac"}
            wait_for(lambda: any(gateway.row(name)["moving_to"] for name in "ac"))
            gateway.popen.kill()
            gateway.popen.wait()
            gateway.start()
            await_swaps(1)
            failed.clear()
            await_swaps(5)
        finally:
            done.set()
    assert [client.result() for client in clients] == [None] * 4
    assert not failed and set(answered) == {"ok "}
    assert {name: gateway.row(name)["pid"] for name in "ac"} == pids


def test_only_what_the_newcomer_needs_leaves_while_that_comes_in(world, serve):
    world.set("capacity", 150 * MIB)
    world.faults("alone")
    gateway = serve({name: model(64, memory="70MiB", cache="drop") for name in "ab"})
    for name in "abab":
        gateway.chat(name)
    assert gateway.settled() == {"a": "parked", "b": "running"}
    assert 32 < gateway.row("a")["gpu_bytes"] / MIB <= 48
    out, back = (gateway.events("swap", to=to)[-1] for to in ("parked", "running"))
    assert out["bytes"]["total"] == back["bytes"]["total"] == 24 * MIB and not out["bytes"]["moved"]
    assert back["time"] - back["seconds"] < out["time"] - out["seconds"] / 2
    assert (
        len([each for each in gateway.events("notice") if "cache plugin" in each["message"]]) == 2
    )


def test_a_park_goes_in_stages_and_survives_the_failure_of_a_later_one(world, serve):
    world.set("capacity", 150 * MIB)
    world.faults("alone")
    gateway = serve({name: model(64, memory="70MiB") for name in "ab"})
    for name in "abab":
        gateway.chat(name)
    assert gateway.settled() == {"a": "parked", "b": "running"}
    last_stage = Process(gateway.row("a")["pid"]).status().direct.phases["checkpoint"]
    out, back = (gateway.events("swap", to=to)[-1]["bytes"] for to in ("parked", "running"))
    assert last_stage.total_bytes < out["total"] == back["total"] == 24 * MIB

    pid = gateway.row("b")["pid"]
    world.set("fail-nth", 48)  # a call of the second or third stage
    gateway.chat("a")
    assert gateway.settled() == {"a": "running", "b": "host"}
    world.set("fail-nth", 0)
    gateway.chat("b")
    assert gateway.row("b")["pid"] == pid


def test_no_process_is_started_for_a_swap(world, serve):
    room_for(world, 1)
    gateway = serve({name: cuda() for name in "ab"})
    for name in "ab":
        gateway.chat(name)
    gateway.settled()
    wait_for(lambda: len(procfs.descendants(gateway.popen.pid)) == 2 + 3)
    ready = {*procfs.descendants(gateway.popen.pid)}
    world.faults("hold-lock")
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(gateway.chat, "a")
        world.holding()
        during = {*procfs.descendants(gateway.popen.pid)}
        world.faults()
        answer.result()
    assert during == ready
