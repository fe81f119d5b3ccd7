"""What release 0.1.0 wrote still opens. Each file in `tests/data/0.1.0` was written by it."""

import json
import shutil
from pathlib import Path

import pytest

import ckptscope
from ckptscope.analysis.scaling import Sweep
from ckptscope.checkpoint.driver import verdicts
from support.standin import DATA

RELEASED = DATA / "0.1.0"


def test_a_capture():
    capture = ckptscope.open(RELEASED / "small.ckpt")
    assert len(capture.calls) == 1386 and capture.meta["driver"] == "580.178.04"
    assert list(capture.phases["name"]) == ["lock", "checkpoint", "restore", "unlock"]


def test_an_abi_table(world, tmp_path):
    (folder := tmp_path / "ckptscope" / "abi").mkdir(parents=True)
    shutil.copy(RELEASED / "581.1.json.gz", folder)
    show = ["abi", "show", "581.1", "NVOS54_PARAMETERS", "--json"]
    shown = json.loads(world.ckptscope(*show, env={"XDG_DATA_HOME": str(tmp_path)}).stdout)
    assert (shown["size"], shown["fields"][2]["name"]) == (32, "cmd")


def test_a_saved_image(world):
    find = ["image", "find", RELEASED / "made-up.img", "--type", "hex", "--json", "--value"]
    found = json.loads(world.ckptscope(*find, b"made by 0.1.0".hex()).stdout)
    assert (found["address"], found["bytes"], found["bounds"]) == (0x7F0000000000, 9001, "shim")
    assert [match["offset"] for match in found["matches"]] == [5000]


def test_a_sweep():
    saved = json.loads((RELEASED / "sweep.json").read_text())
    again = Sweep.from_json(saved).as_json()
    assert len(saved["samples"]) == len(saved["fits"]) == 4
    for was, sample in zip(saved["samples"], again["samples"], strict=True):
        assert sample.items() >= was.items()
    for was, fit in zip(saved["fits"], again["fits"], strict=True):
        assert {key: fit[key] for key in was} == pytest.approx(was)


def test_a_verdict(world, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    pid = world.start(mib=1).pid
    assert verdicts.speaks_protocol(pid) is None
    (folder := Path(tmp_path, "ckptscope", "verdicts")).mkdir(parents=True)
    shutil.copy(RELEASED / "verdict.json", folder / f"{verdicts.build_id(pid)}.json")
    assert verdicts.speaks_protocol(pid) is True
