"""Whatever hangs is given up in time, and the other models are served."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from http.client import IncompleteRead

import pytest

from support.gateway import MODEL_MIB, SERVER, is_gone, model, room_for
from support.standin import wait_for

CHAT = "/v1/chat/completions"


def cuda(**settings):
    return model(MODEL_MIB, stop_timeout=0.5, **settings)


@pytest.mark.parametrize("how", ["hangs", "is stopped"])
def test_a_server_that_falls_silent_with_a_request_does_not_keep_the_card(world, serve, how):
    room_for(world, 1)
    gateway = serve({"a": cuda(timeout=2), "b": cuda()})
    pid = gateway.ask(CHAT, {"model": "a"})["id"]
    gateway.settled()
    if how == "hangs":
        gateway.ask("/upstream/a/hang")
    else:
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(gateway.ask, CHAT, {"model": "a"}, 504)
        wait_for(lambda: gateway.row("a")["in_flight"])
        gateway.chat("b")
        assert stuck.result()["error"]["code"] == "gateway_timeout"
    assert is_gone(pid) and gateway.ask(CHAT, {"model": "a"})["id"] != pid


def test_one_stream_that_stalls_is_cut_and_its_server_stays(serve, tmp_path):
    gateway = serve({"a": model(timeout=1)})
    pid = gateway.ask(CHAT, {"model": "a"})["id"]
    stalled = gateway.stream("a", hold=str(tmp_path / "never"))
    with stalled, pytest.raises((IncompleteRead, ConnectionError)):
        stalled.read()
    gateway.chat("a", pause=0.5)  # longer than the timeout in all, but never silent for that long
    assert gateway.row("a")["pid"] == pid and gateway.events("request", status=504)


def hang_in_a_restore(gateway, pool):
    gateway.chat("a")
    wait_for(lambda: gateway.row("a")["state"] == "host")
    gateway.world.faults("hold-restore", pid=gateway.row("a")["pid"])
    waiting = pool.submit(gateway.chat, "a")
    return gateway.world.holding(), waiting


def test_a_restore_that_never_returns_is_given_up(world, serve):
    room_for(world, 1)
    gateway = serve({"a": cuda(swap="staging", ttl=0.1, start_timeout=4), "b": cuda()})
    with ThreadPoolExecutor() as pool:
        pid, waiting = hang_in_a_restore(gateway, pool)
        gateway.chat("b")
        waiting.result()
    assert is_gone(pid) and "within 4 s" in gateway.row("a")["last_error"]


def test_sigterm_ends_the_gateway_while_a_restore_hangs(world, serve):
    room_for(world, 1)
    gateway = serve({"a": cuda(swap="staging", ttl=0.1)}, drain=0)
    with ThreadPoolExecutor() as pool:
        pid, _ = hang_in_a_restore(gateway, pool)
        gateway.popen.terminate()
        assert gateway.popen.wait(30) == 0 and is_gone(pid)


def test_a_server_has_its_stop_timeout_and_no_more(serve, tmp_path):
    def shell(on_sigterm, **settings):
        script = f'trap "{on_sigterm}" TERM; "$@" & while :; do sleep 0.05; done'
        return {"cmd": ["sh", "-c", script, "sh", *SERVER], "cwd": str(tmp_path), **settings}

    tidy, deaf = shell("sleep 1; touch tidied; exit", stop_timeout=60), shell(":", stop_timeout=0.5)
    gateway = serve({"tidy": tidy, "deaf": deaf})
    for name in ("tidy", "deaf"):
        gateway.chat(name)
        pid = gateway.row(name)["pid"]
        gateway.ask(f"/admin/models/{name}/unload", b"")
        assert is_gone(pid)
    assert (tmp_path / "tidied").exists()


def test_on_driver_595_a_server_leaves_the_gpu_before_it_ends(world, serve):
    room_for(world, 1)
    world.set("version", "595.71.05")
    gateway = serve({"a": cuda(swap="staging", ttl=0.5)})
    gateway.chat("a")
    wait_for(lambda: gateway.row("a")["state"] == "host")
    pid = gateway.ask(CHAT, {"model": "a"})["id"]
    gateway.popen.terminate()
    assert gateway.popen.wait(30) == 0 and is_gone(pid)
    assert (world.folder / f"tenant.{pid}").read_text().split() == ["0", "0"]
