"""Three real Ray nodes on this machine. One test, since a cluster takes long to start."""

import http.client
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import ray_cluster
from support.gateway import is_gone, kill_servers, model, text_of
from support.standin import wait_for

pytestmark = [ray_cluster.needs_ray, pytest.mark.timeout(400)]


@pytest.fixture
def cluster(world):
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="r", ignore_cleanup_errors=True) as home:
        cluster = ray_cluster.Cluster(world, Path(home), 3)
        yield cluster
        cluster.close()
        kill_servers(Path(home))


def test_a_cluster_serves_through_the_loss_of_a_node(world, cluster, serve, tmp_path):
    models = {name: model(4, ttl=ttl) for name, ttl in zip("abc", (0.1, 0, 0), strict=True)}
    for settings in models.values():
        settings["concurrency"] = 1
    gateway = serve(models, "--ray", cluster.address, env=cluster.env)
    wait_for(lambda: len(gateway.ask("/status")["nodes"]) == 3, 120)
    check_replicas_reloads_and_a_hand_over(gateway, cluster, models, tmp_path / "on")
    check_serving(gateway, cluster, tmp_path / "go")


def check_replicas_reloads_and_a_hand_over(gateway, cluster, models, go):
    def held_stream():
        stream = gateway.stream("twins", hold=str(go))
        first = stream.readline()
        return json.loads(first[6:])["id"], first, stream

    twins = model(4, replicas={"max": 2}, concurrency=1)
    assert gateway.reload(models | {"twins": twins})["added"] == ["twins"]
    streams = [held_stream(), held_stream()]
    pids = {pid for pid, _, _ in streams}
    assert len({*map(cluster.node_of, pids)}) == 2
    old = gateway.take_over()
    go.touch()
    assert [text_of(first + rest.read()) for _, first, rest in streams] == ["ok ok ok "] * 2
    assert old.wait(100) == 0
    assert gateway.ask("/v1/chat/completions", {"model": "twins"})["id"] in pids
    assert not gateway.events("swap", **{"from": "stopped"})
    gateway.ask("/admin/models/twins/unload", b"")
    assert all(map(is_gone, pids)) and b"==> " in gateway.ask("/admin/models/twins/log")
    assert gateway.reload(models)["removed"] == ["twins"]


def check_serving(gateway, cluster, go):
    def pid_of(name):
        return gateway.ask("/v1/chat/completions", {"model": name})["id"]

    pids = {name: pid_of(name) for name in "abc"}
    nodes = {name: cluster.node_of(pid) for name, pid in pids.items()}
    assert sorted(nodes.values()) == [0, 1, 2]
    wait_for(lambda: gateway.row("a")["state"] == "host")
    assert pid_of("a") == pids["a"]  # woken where it was, not started elsewhere

    with gateway.stream("b", max_tokens=10**6, pause=0.01) as response:
        response.readline()
    wait_for(lambda: gateway.ask("/upstream/b/")["hangups"])

    victim = next(name for name in "bc" if nodes[name])  # not on the head
    streams = {name: gateway.stream(name, hold=str(go)) for name in "abc"}
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(pid_of, victim)
        wait_for(lambda: gateway.row(victim)["waiting"] == 1)
        cluster.kill(nodes[victim])
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            streams.pop(victim).read()
        assert cluster.node_of(moved := waiting.result()) != nodes[victim]
    go.touch()
    assert [text_of(stream.read()) for stream in streams.values()] == ["ok ok ok "] * 2
    assert len(gateway.events("node_lost")) == 1
    assert [event["model"] for event in gateway.events("request", status=502)] == [victim]

    gateway.popen.terminate()
    assert gateway.popen.wait(100) == 0
    assert not os.path.exists(f"/proc/{moved}")
