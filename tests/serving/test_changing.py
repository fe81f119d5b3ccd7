"""Reloads and hand-overs. For the 20 hand-overs of the whole run, set CKPTSCOPE_HAND_OVERS=20."""

import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.gateway import MODEL_MIB, is_gone, model, room_for, text_of
from support.standin import wait_for

CHAT = "/v1/chat/completions"
HAND_OVERS = int(os.getenv("CKPTSCOPE_HAND_OVERS", "4"))


@contextmanager
def streaming(gateway, *orders):
    """Have a client for each order of models. Any stream that fails or is cut fails the block."""
    finished, done = [], threading.Event()

    def client(names):
        for name in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(names)):
            gateway.chat(name, pause=0.05)
            finished.append(name)

    def await_streams(count):
        target = len(finished) + count
        wait_for(lambda: len(finished) >= target or any(each.done() for each in clients))

    with ThreadPoolExecutor(len(orders)) as pool:
        clients = [pool.submit(client, names) for names in orders]
        try:
            yield await_streams
        finally:
            done.set()
    assert [each.result() for each in clients] == [None] * len(orders)
    print(len(finished), "streams")


def pids(gateway, names):
    return [gateway.ask(CHAT, {"model": name})["id"] for name in names]


def test_100_reloads_cut_no_stream_and_restart_only_what_has_changed(world, serve, tmp_path):
    room_for(world, 1)
    models = {"a": model(MODEL_MIB), "b": model(MODEL_MIB), "c": model(gpus="none")}
    gateway, go = serve(models, turn=0.2), tmp_path / "go"
    before = pids(gateway, "abc")
    long = gateway.stream("c", hold=str(go))
    with streaming(gateway, "ab", "ba", "c", "c") as await_streams:
        for number in range(100):
            edition = model(gpus="none", env={"NAME": str(number // 5)})
            changed = {"a": model(MODEL_MIB, ttl=100 + number), "c": edition, f"{number}": model()}
            gateway.configure(models | changed, turn=0.2)
            gateway.popen.send_signal(signal.SIGHUP)
            wait_for(lambda number=number: gateway.events("reloaded")[number:])
            await_streams(1)
    assert pids(gateway, "ab") == before[:2] and gateway.ask(CHAT, {"model": "c"})["name"] == "19"
    go.touch()
    assert text_of(long.read()) == "ok ok ok "
    wait_for(lambda: is_gone(before[2]) and len(gateway.row("c")["replicas"]) == 1)


def test_a_removed_model_finishes_its_stream_and_takes_no_other(serve, tmp_path):
    gateway, go = serve({"a": model(concurrency=1), "b": model()}), tmp_path / "go"
    (pid,), stream = pids(gateway, "a"), gateway.stream("a", hold=str(go))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.ask, CHAT, {"model": "a"}, 404)
        wait_for(lambda: gateway.row("a")["waiting"])
        assert gateway.reload({"b": model()})["removed"] == ["a"]
        waiting.result()
    go.touch()
    assert text_of(stream.read()) == "ok ok ok "
    wait_for(lambda: is_gone(pid))


@pytest.mark.timeout(600)
def test_hand_overs_cut_no_stream_and_start_no_server(world, serve, tmp_path):
    room_for(world, 1)
    models = {"a": model(MODEL_MIB), "b": model(MODEL_MIB, park=False), "c": model(gpus="none")}
    gateway, go = serve(models, turn=0.2), tmp_path / "go"
    before, url, old = pids(gateway, "abc"), gateway.url, []
    long = gateway.stream("c", hold=str(go))
    with streaming(gateway, "ab", "ba", "a", "c") as await_streams:
        for _ in range(HAND_OVERS):
            old.append(gateway.take_over())
            await_streams(8)
            assert not gateway.events("swap", **{"from": "stopped"})
    assert gateway.url == url and pids(gateway, "abc") == before
    assert gateway.row("c")["in_flight"] == 1  # the first gateway's, through all of the others
    go.touch()
    assert text_of(long.read()) == "ok ok ok "
    assert [each.wait(60) for each in old] == [0] * HAND_OVERS
    wait_for(lambda: gateway.row("c")["in_flight"] == 0)
    gateway.popen.terminate()
    assert gateway.popen.wait(30) == 0 and all(map(is_gone, before))


def test_a_start_that_is_under_way_goes_on_under_the_next_gateway(serve, tmp_path):
    late = ["sh", "-c", f'until [ -e {tmp_path}/go ]; do sleep 0.05; done; exec "$@"', "sh"]
    gateway = serve({"a": {"cmd": late + model()["cmd"]}})
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.ask, CHAT, {"model": "a"})
        pid = wait_for(lambda: gateway.row("a")["pid"])
        gateway.take_over()
        (tmp_path / "go").touch()
        assert waiting.result()["id"] == pid


def test_a_successor_with_a_bad_file_leaves_the_running_gateway_alone(world, serve):
    gateway = serve({"a": model()})
    before = pids(gateway, "a")
    gateway.configure({"a": {"ttl": "soon"}})
    world.ckptscope("serve", gateway.file, "--take-over", status=1, env=gateway.env)
    assert pids(gateway, "a") == before and not gateway.events("handed_over")
