from support.gateway import MODEL_MIB, model, room_for
from support.snapshots import TIED, needs_criu
from support.standin import wait_for


@needs_criu
def test_a_model_with_a_snapshot_need_not_run_and_starts_from_it_anywhere(world, serve, disk):
    room_for(world, 1)
    models = {"a": model(MODEL_MIB, snapshot=True, stop_after=0.5)}
    gateway = serve(models, store=str(disk))
    loaded_as = gateway.ask("/upstream/a/")["env"]["PORT"]
    wait_for(lambda: gateway.row("a")["state"] == "stopped")
    assert "save" in gateway.events("swap")[0]["steps"] and not gateway.events("notice")
    gateway.popen.terminate()
    gateway.popen.wait(30)

    elsewhere = {"XDG_STATE_HOME": str(world.folder / "elsewhere")}  # it shares only the store
    gateway = serve(
        {"a": models["a"] | {"stop_after": 0}, "b": model(MODEL_MIB)},
        store=str(disk),
        env=elsewhere,
    )
    assert gateway.ask("/upstream/a/")["env"]["PORT"] == loaded_as
    assert "snapshot" in gateway.events("swap")[0]["steps"]
    for name in "aba":
        gateway.chat(name)
    assert gateway.settled() == {"a": "running", "b": "parked"}


def tied(kind, *arguments, **settings):
    command = [*TIED, kind, "${PORT}", *map(str, arguments)]
    return {"cmd": command, "snapshot": True, "stop_after": 0.2, **settings}


def ask_and_let_stop(gateway):
    answer = gateway.open("/upstream/a/ask").read().decode()
    wait_for(lambda: gateway.row("a")["state"] == "stopped")
    return answer


def started_from_snapshot(gateway):
    starts = gateway.events("swap", **{"from": "stopped"})
    return ["snapshot" in each["steps"] and "save" not in each["steps"] for each in starts]


@needs_criu
def test_a_model_that_talks_to_its_worker_over_tcp_works_after_each_stop(serve, disk):
    gateway = serve({"a": tied("worker_over_tcp")}, store=str(disk))
    assert [ask_and_let_stop(gateway) for _ in range(3)] == ["intact"] * 3
    assert started_from_snapshot(gateway) == [False, True, True] and not gateway.events("notice")


@needs_criu
def test_further_replicas_start_from_the_snapshot(world, serve, disk, tmp_path):
    room_for(world, 2)
    settings = model(MODEL_MIB, snapshot=True, replicas={"max": 2}, concurrency=1)
    gateway = serve({"a": settings}, store=str(disk))
    with gateway.stream("a", hold=str(tmp_path / "never")):
        gateway.chat("a")
    assert started_from_snapshot(gateway) == [False, True] and not gateway.events("notice")
