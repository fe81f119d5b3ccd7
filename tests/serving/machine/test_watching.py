"""The processes and the GPU are believed over the gateway's own accounts."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptscope import Job
from support.gateway import MODEL_MIB, is_gone, model, room_for
from support.standin import CKPTSCOPE, MIB, ROOT, wait_for

CHAT = "/v1/chat/completions"
SUPPORT = ROOT / "tests" / "support"


@pytest.fixture
def pair(world, serve):
    """Two models, and room for one."""
    room_for(world, 1)
    return serve({name: model(MODEL_MIB) for name in "ab"})


@pytest.mark.parametrize("words", [["suspend"], ["suspend", "--keep-context"], ["lock"]])
def test_a_server_that_was_taken_away_by_hand_is_brought_back_for_a_request(world, pair, words):
    pid = pair.ask(CHAT, {"model": "a"})["id"]
    wait_for(lambda: pair.events("chore"))
    world.ckptscope(*words, "--pid", pid)
    assert pair.ask(CHAT, {"model": "a"})["id"] == pid


def test_a_suspend_and_a_resume_by_hand_are_noticed_without_a_request(world, pair):
    pid = pair.ask(CHAT, {"model": "a"})["id"]
    wait_for(lambda: pair.events("chore"))
    world.ckptscope("suspend", "--pid", pid)
    wait_for(lambda: pair.events("noticed", model="a", to="host"))
    assert pair.row("a")["gpu_bytes"] == 0
    world.ckptscope("resume", "--pid", pid)
    wait_for(lambda: pair.events("noticed", model="a", to="running"))
    pair.chat("b")
    assert pair.settled() == {"a": "parked", "b": "running"} and Job([pid]).state() == "parked"


def test_what_a_server_leaked_is_counted_and_ends_with_it(world, serve):
    room_for(world, 2)
    gateway = serve({name: model(MODEL_MIB) for name in "ab"})
    gateway.chat("a")
    fresh = gateway.row("a")
    gateway.ask("/upstream/a/leak", b"32")
    wait_for(lambda: gateway.row("a")["gpu_bytes"] >= fresh["gpu_bytes"] + 32 * MIB)
    os.kill(fresh["pid"], 9)
    wait_for(lambda: gateway.events("swap", why="restart"))
    gateway.chat("b")
    assert gateway.settled() == {"a": "running", "b": "running"}
    assert gateway.row("a")["reserved_bytes"] == fresh["reserved_bytes"]


def test_the_next_model_waits_for_memory_that_outlasts_its_process(world, serve):
    room_for(world, 1)
    gateway = serve({name: model(MODEL_MIB, swap="restart") for name in "ab"})
    pid = gateway.ask(CHAT, {"model": "a"})["id"]
    capacity, held = int((world.folder / "capacity").read_text()), gateway.row("a")["gpu_bytes"]
    os.kill(pid, signal.SIGSTOP)  # so that its memory can be made to linger before it is dead
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.chat, "b")
        wait_for(lambda: gateway.row("a")["moving_to"] or is_gone(pid))
        world.set("capacity", capacity - held)
        wait_for(lambda: is_gone(pid))
        time.sleep(1)
        assert gateway.row("b")["pid"] is None
        world.set("capacity", capacity)
        waiting.result()
    assert not [event for event in gateway.events("swap") if event["error"]]


def test_an_engine_in_a_container_is_sized_and_stopped(world, serve):
    room_for(world, 1)
    docker = [sys.executable, "-S", str(SUPPORT / "container.py")]
    world.popen([*docker, "daemon", world.folder])
    # The stand-in's NVML lists a process at once only if it maps its memory.
    inside = [*CKPTSCOPE, "run", "--direct", "--", *model(MODEL_MIB)["cmd"]]
    engine = {"cmd": [*docker, "run", str(world.folder), *inside]}
    engine["stop_cmd"] = [*docker, "stop", str(world.folder)]
    gateway = serve({"a": engine, "b": model(MODEL_MIB)})
    pid = gateway.ask(CHAT, {"model": "a"})["id"]
    assert pid != gateway.row("a")["pid"]
    assert MODEL_MIB <= gateway.row("a")["gpu_bytes"] / MIB < MODEL_MIB + 8
    gateway.chat("b")
    assert gateway.settled() == {"a": "stopped", "b": "running"} and is_gone(pid)
    pid = gateway.ask(CHAT, {"model": "a"})["id"]
    os.kill(gateway.row("a")["pid"], 9)  # its client
    wait_for(lambda: is_gone(pid))


def test_a_tree_whose_front_end_has_no_context_goes_through_every_tier(world, serve, disk):
    pytest.importorskip("uvloop")
    room_for(world, 1)
    engine = {"cmd": [sys.executable, str(SUPPORT / "front_end.py"), "${PORT}"], "memory": "40MiB"}
    models = {"a": engine, "b": model(MODEL_MIB)}
    gateway = serve(models, store=str(disk))

    def check():
        with gateway.open("/upstream/a/") as response:
            assert response.read() == b"(0, [])"
        return gateway.row("a")["pid"]

    pid = check()
    gateway.chat("b")
    assert gateway.settled()["a"] == "parked"
    gateway.take_over()
    assert gateway.settled()["a"] == "parked" and check() == pid
    for tier, ram in (("host", "1GiB"), ("store", "1MiB")):
        gateway.reload(models | {"a": engine | {"ttl": 0.2}}, store=str(disk), host_ram=ram)
        wait_for(lambda tier=tier: gateway.row("a")["state"] == tier)
        assert check() == pid
    assert not gateway.events("notice") and not gateway.events("noticed")
