"""Our bytes against those that NVIDIA's utility was recorded sending."""

import json
import os
import sys

import pytest

from ckptscope import Process
from ckptscope.checkpoint.driver import protocol, service
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.protocol import Action
from support.operating import CASES, GPU0


def written(name):
    case = next(case for case in CASES if case["name"] == name)
    writes = (call for call in case["pipe"] if call["call"] == "write")
    return [bytes.fromhex(call["data"]).ljust(call["length"], b"\0") for call in writes]


def test_our_bytes_equal_the_utilitys(world, monkeypatch):
    client, sent, write = Client(world.start(mib=4).pid), [], os.write
    uuid = bytes.fromhex(GPU0[4:].replace("-", ""))
    monkeypatch.setattr(os, "write", lambda fd, data: sent.append(data) or write(fd, data))

    def wrong_state():
        with pytest.raises(Exception, match="ILLEGAL_STATE"):
            client.act(Action.RESTORE)

    steps = {
        "state": client.state,
        "wrong-state": wrong_state,
        "lock-timeout": lambda: client.lock(1234),
        "state-locked": client.state,
        "checkpoint": lambda: client.act(Action.CHECKPOINT),
        "state-checkpointed": client.state,
        "restore-device-map": lambda: client.act(Action.RESTORE, {uuid: uuid}),
        "unlock": lambda: client.act(Action.UNLOCK),
    }
    for name, step in steps.items():
        sent.clear()
        step()
        assert sent == written(name), name
    assert protocol.command(protocol.Op.TOGGLE) == written("toggle-out")[-1]


@pytest.mark.parametrize(
    ("name", "descriptors"),
    [
        ("cuda00001400006", (5, 6)),
        ("cuda0000a80002b", (42, 43)),
        ("cuda-EvtHandlr", None),
        ("cuda-EvtHandlr0", None),
        ("cuda0000140006", None),
    ],
)
def test_the_service_thread_is_known_by_its_name(name, descriptors):
    assert protocol.service_descriptors(name) == descriptors


def test_a_thread_id_stands_for_its_process(world):
    target = world.start(mib=4)
    process = Process(service.service_thread(target.pid).tid)
    assert (process.pid, process.state()) == (target.pid, "running")


def loaded_by(world, code):
    listing = "import sys, json; print(json.dumps(sorted(set(sys.modules) - before)))"
    program = f"import sys; before = set(sys.modules)\n{code}\n{listing}"
    done = world.run([sys.executable, "-c", program], check=True)
    return {name.partition(".")[0] for name in json.loads(done.stdout.splitlines()[-1])}


def test_driving_a_process_loads_no_third_party_module(world):
    target = world.start(mib=4)
    code = f"""
import importlib, pathlib, ckptscope
from ckptscope.cli._main import main
folder = pathlib.Path(importlib.import_module("ckptscope.checkpoint").__file__).parent
for path in folder.glob("**/[a-z]*.py"):
    parts = path.relative_to(folder).with_suffix("").parts
    importlib.import_module(".".join(("ckptscope.checkpoint", *parts)))
for command in "state lock checkpoint restore unlock suspend resume doctor".split():
    assert main([command, "--pid", "{target.pid}"]) == 0
ckptscope.Process, ckptscope.Job
"""
    assert loaded_by(world, code) - sys.stdlib_module_names == {"ckptscope"}


def test_the_utilitys_query_avoids_the_slow_imports(world, tmp_path):
    world.env["XDG_STATE_HOME"] = str(tmp_path)
    arguments = ["--get-state", "--pid", str(world.start(mib=4).pid)]
    loaded = loaded_by(
        world, f"from ckptscope.cli.cuda_checkpoint.main import main; main({arguments})"
    )
    assert "select" in loaded
    assert not loaded & {"typing", "argparse", "ctypes", "threading", "subprocess", "pathlib"}
