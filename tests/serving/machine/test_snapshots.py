import os
import shutil
import sys

import pytest

from ckptscope import Store
from support.gateway import MODEL_MIB, model, room_for
from support.snapshots import TIED, Server, chunk_names, harmed, needs_criu
from support.standin import wait_for

pytestmark = needs_criu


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


def ask_and_let_stop(gateway, name="a"):
    answer = gateway.open(f"/upstream/{name}/ask").read().decode()
    wait_for(lambda: gateway.row(name)["state"] == "stopped")
    return answer


def started_from_snapshot(gateway):
    starts = gateway.events("swap", **{"from": "stopped"})
    return ["snapshot" in each["steps"] and "save" not in each["steps"] for each in starts]


def test_a_model_that_talks_to_its_worker_over_tcp_works_after_each_stop(serve, disk):
    gateway = serve({"a": tied("worker_over_tcp")}, store=str(disk))
    assert [ask_and_let_stop(gateway) for _ in range(3)] == ["intact"] * 3
    assert started_from_snapshot(gateway) == [False, True, True] and not gateway.events("notice")


def test_further_replicas_start_from_the_snapshot(world, serve, disk, tmp_path):
    room_for(world, 2)
    settings = model(MODEL_MIB, snapshot=True, replicas={"max": 2}, concurrency=1)
    gateway = serve({"a": settings}, store=str(disk))
    with gateway.stream("a", hold=str(tmp_path / "never")):
        gateway.chat("a")
    assert started_from_snapshot(gateway) == [False, True] and not gateway.events("notice")


def notices(gateway):
    return " ".join(event["message"] for event in gateway.events("notice"))


def names(folder):
    return [each.name for each in Store(folder).snapshots()]


def test_new_weights_code_or_variables_get_a_fresh_start_and_a_new_snapshot(serve, disk, tmp_path):
    for name, text in {"v1": "old", "v2": "new", "engine.py": "VERSION = 1"}.items():
        (tmp_path / name).write_text(text)
    (link := tmp_path / "weights").symlink_to("v1")
    models = {"a": tied("loading", "weights", cwd=str(tmp_path))}
    gateway = serve(models, store=str(disk))
    assert [ask_and_let_stop(gateway) for _ in range(2)] == ["old 1 None"] * 2
    link.unlink()
    link.symlink_to("v2")
    assert ask_and_let_stop(gateway) == "new 1 None"
    (tmp_path / "engine.py").write_text("VERSION = 22")
    assert [ask_and_let_stop(gateway) for _ in range(2)] == ["new 22 None"] * 2
    assert started_from_snapshot(gateway) == [False, True, False, False, True]
    assert "weights has changed" in notices(gateway)
    gateway.popen.terminate()
    gateway.popen.wait(30)
    gateway = serve(models, store=str(disk), env={"FLAVOUR": "spicy"})
    assert ask_and_let_stop(gateway) == "new 22 spicy" and len(names(disk)) == 1


@pytest.mark.parametrize("fault", ["never ready", "wrong token"])
def test_a_snapshot_whose_server_does_not_work_is_given_up(serve, disk, tmp_path, fault):
    settings, words = tied("broken_as_a_replica", ready="/deep"), "The server of a ended"
    if fault == "wrong token":
        script = shutil.copy(TIED[1], tmp_path / "vllm")
        settings = tied("", cmd=[sys.executable, str(script), "completing", "${PORT}", "unlike"])
        words = "A request gave 'b', and gave 'a'"
    gateway = serve({"a": settings}, store=str(disk))
    answers = {ask_and_let_stop(gateway) for _ in range(4)}
    assert answers in ({"fine"}, {'{"choices": [{"text": "a"}]}'})
    assert notices(gateway).count(f"is given up. {words}") == 2 and names(disk) == []
    assert "snapshot" not in gateway.events("swap", **{"from": "stopped"})[-1]["steps"]


def test_a_known_engine_is_checked_and_its_random_key_makes_nothing_stale(serve, disk, tmp_path):
    script = shutil.copy(TIED[1], tmp_path / "vllm")
    settings = tied("", cmd=[sys.executable, str(script), "completing", "${PORT}"])
    gateway = serve({"a": settings}, store=str(disk))
    assert ask_and_let_stop(gateway) == ask_and_let_stop(gateway)
    assert started_from_snapshot(gateway) == [False, True] and not gateway.events("notice")
    assert "check" in gateway.events("swap", **{"from": "stopped"})[1]["steps"]


def test_outdated_snapshots_go_and_those_of_other_drivers_stay(world, serve, disk):
    gateway = serve({"a": tied("telling", "A")}, store=str(disk))
    ask_and_let_stop(gateway)
    gateway.reload({"a": tied("telling", "B")}, store=str(disk))
    ask_and_let_stop(gateway)
    assert len(names(disk)) == 1
    for version in ("595.71.05", "580.142"):
        world.set("version", version)
        ask_and_let_stop(gateway)
    assert sorted(each.driver for each in Store(disk).snapshots()) == ["580.142", "595.71.05"]
    assert started_from_snapshot(gateway) == [False, False, False, True]


def test_a_server_that_is_killed_on_its_way_to_the_store_leaves_no_pin(world, serve, disk):
    world.faults("hold-checkpoint")
    gateway = serve({"a": model(MODEL_MIB, snapshot=True, preload=True)}, store=str(disk))
    pid = world.holding()
    wait_for(lambda: Store(disk).pins())
    world.faults()
    os.kill(pid, 9)
    wait_for(lambda: not Store(disk).pins())
    gateway.chat("a")


def test_the_least_recently_used_goes_but_never_one_that_was_saved_by_hand(world, serve, disk):
    world.ckptscope("snapshot", "save", "mine", "-p", Server(world).pid, "--store", disk)
    models = {name: tied("telling", name) for name in "abc"}
    gateway = serve(models, store=str(disk))
    for name in "aba":
        ask_and_let_stop(gateway, name)
    sizes = [each.stored_bytes for each in Store(disk).snapshots()]
    gateway.reload(models, store=str(disk), store_limit=f"{sum(sizes) + sizes[0] // 2}B")
    ask_and_let_stop(gateway, "c")
    assert [name[0] for name in names(disk)] == ["a", "c", "m"]
    assert "evicted: b-" in notices(gateway)
    assert len(chunk_names(disk)) and Store(disk).verify() == []


def test_a_remote_that_is_damaged_costs_only_a_fresh_start(world, serve, disk):
    top = {"store": str(disk / "store"), "remote": f"file://{disk}/bucket"}
    gateway = serve({"a": tied("telling", "A")}, **top)
    ask_and_let_stop(gateway)
    wait_for(lambda: [*disk.glob("bucket/snapshots/*")])
    shutil.rmtree(disk / "store")
    assert not ask_and_let_stop(gateway).startswith("original")
    shutil.rmtree(disk / "store")
    with harmed(next(disk.glob("bucket/chunks/*")), "flipped"):
        assert ask_and_let_stop(gateway).startswith("original")
    assert "starts afresh" in notices(gateway) and "is damaged" in notices(gateway)
