import asyncio
import json
import threading
from types import SimpleNamespace

import pytest

from ckptscope.checkpoint.host import nvml
from ckptscope.errors import Error
from ckptscope.serving.config import Config, Model
from ckptscope.serving.distributed.actor import NodeActor
from ckptscope.serving.exchange import Call
from ckptscope.serving.machine import gpus, node, watchdog
from ckptscope.serving.machine.records import Records, ServerRecord, boot
from support.gateway import SERVER


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def test_a_server_that_lives_but_is_no_longer_ready_is_restarted(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_WATCH_S", 0.02)
    monkeypatch.setattr(watchdog, "_PROBE_EVERY_S", 0.05)
    events, model = [], Model("a", tuple(SERVER), gpus=0)

    async def scenario(machine):
        await machine.open()
        try:
            async with machine.exchange("a", Call("GET", "/fall-ill", [], b"")) as reply:
                assert reply.status == 200
            async with asyncio.timeout(60):
                while not any(event.get("why") == "restart" for event in events):
                    await asyncio.sleep(0.02)
        finally:
            await machine.close()

    asyncio.run(scenario(node.Node(Config(tmp_path / "m.yaml", {"a": model}), events.append)))
    (crash,) = (event for event in events if event["event"] == "crash")
    assert crash["error"].startswith("/health of a no longer gives 200.")


def test_records_of_another_boot_or_cut_short_are_dropped_and_newer_ones_refused(tmp_path):
    records = Records.take(tmp_path / "m.yaml")
    records.write(kept := ServerRecord("a", "f", 11, 1, boot(), 1, [], outside=[], stop_cmd=[]))
    records.write(kept._replace(pid=12, boot="an earlier one"))
    (records.folder / "13.json").write_text('{"version": 1, "mo')
    assert records.left_behind() == [kept] and len([*records.folder.glob("*.json")]) == 1
    (records.folder / "14.json").write_text(json.dumps({"version": 3}))
    with pytest.raises(Error, match="a newer ckptscope"):
        records.left_behind()
    records.close()


def test_a_later_gateway_knows_version_1_records_and_snapshot_names(tmp_path):
    model = Model("org/chat 7B", ("server", "${PORT}"), env={"A": "1"}, cwd="/srv")
    assert (model.file_name, model.fingerprint) == ("org-chat-7B-4ab8e9d6", "75f3db0adf5d6bd2")
    records = Records.take(tmp_path / "m.yaml")
    fields = {"model": "a", "fingerprint": "f", "pid": 11, "started": 7, "boot": boot()}
    fields |= {"port": 20001, "gpus": ["GPU-0"], "ready": True, "size": 5, "pins": ["ab"]}
    (records.folder / "11.json").write_text(json.dumps({"version": 1, **fields}))
    (found,) = records.left_behind()
    assert found._asdict().items() >= fields.items()
    records.close()


def test_health_fails_while_the_gpus_cannot_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "_WATCH_S", 0.02)
    monkeypatch.setattr(watchdog, "_STALE_S", 0.5)
    driver_answers = threading.Event()
    monkeypatch.setattr(nvml, "gpus", lambda: driver_answers.wait() and [])

    async def scenario(machine):
        driver_answers.set()
        await machine.open()
        try:
            async with asyncio.timeout(30):
                driver_answers.clear()
                while not machine.problems():
                    await asyncio.sleep(0.02)
                assert machine.problems()[0].startswith("The GPUs could not be read")
                driver_answers.set()
                while machine.problems():
                    await asyncio.sleep(0.02)
        finally:
            driver_answers.set()
            await machine.close()

    asyncio.run(scenario(node.Node(Config(tmp_path / "m.yaml", {}), [].append)))


@pytest.mark.parametrize(("order", "meant"), [(None, 1), ("PCI_BUS_ID", 0)])
def test_among_mixed_gpus_cuda_says_which_one_a_number_means(monkeypatch, order, meant):
    cards = [SimpleNamespace(number=n, uuid=f"GPU-{n}", name=n, free_bytes=1) for n in (0, 1)]
    monkeypatch.setattr(nvml, "gpus", lambda: cards)
    monkeypatch.setattr(gpus, "_LIST_GPUS", "print('GPU-1')")  # the fastest comes first
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order or "FASTEST_FIRST")
    assert gpus.visible() == [cards[meant]]


def test_on_ray_an_end_that_overtakes_its_admit_holds_no_model(tmp_path):
    async def scenario(actor):
        assert await actor.open() is None
        try:
            await actor.end(1)
            assert (await actor.admit(1, "a")).code == "unavailable"
            assert await actor.admit(2, "a") is None
            await actor.end(2)
            assert (await actor.news()).status["models"]["a"]["in_flight"] == 0
        finally:
            await actor.close()

    config = Config(tmp_path / "m.yaml", {"a": Model("a", tuple(SERVER), gpus=0)})
    asyncio.run(scenario(NodeActor(config, "node")))
