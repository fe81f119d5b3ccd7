"""Trees with a member that has started CUDA and has no context, as the engines' front ends do."""

import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ckptscope import Job
from support.snapshots import Snapshots, free_port, get, needs_criu
from support.standin import CKPTSCOPE, MIB, ROOT, wait_for

WHOLE = "(0, [])"


class Engine:
    def __init__(self, card, *under):
        pytest.importorskip("uvloop")
        self.card, self.port = card, free_port()
        program = [sys.executable, Path(ROOT, "tests/support/front_end.py"), self.port]
        prefix = [*CKPTSCOPE, *under, "--"] if under else []
        self.popen = card.popen([*prefix, *program], stderr=subprocess.DEVNULL)
        self.pid = self.popen.pid
        assert wait_for(lambda: get(self.port)) == WHOLE

    def __call__(self, *words):
        return self.card.ckptscope(*words, "--tree", "--pid", self.pid)

    def state(self):
        return Job([self.pid], tree=True).state()


@pytest.mark.parametrize("in_store", [False, True], ids=["in RAM", "in a store"])
def test_it_is_parked_and_suspended(card, disk, in_store):
    engine, where = Engine(card, "run", "--direct"), ["--store", disk] * in_store
    for flags in ([["--keep-context"]], [[]], [["--keep-context"], []]):
        for each in flags:
            engine("suspend", *each, *where)
            assert engine.state() == ("parked" if each else "checkpointed")
        engine("resume")
        assert get(engine.port) == WHOLE


def test_its_front_end_is_described_truly(card):
    engine = Engine(card, "run", "--direct")
    for step in ("resume", "suspend"):
        engine(step)
        findings = json.loads(
            card.run([*CKPTSCOPE, "doctor", "--json", "--pid", engine.pid]).stdout
        )
        about_shim = [
            each for each in findings if each["check"] in ("accelerator", "guard", "direct")
        ]
        assert [each for each in about_shim if each["level"] != "ok"] == []
        assert [each["pid"] for each in about_shim].count(engine.pid) == 3


@pytest.mark.parametrize("under", [(), ("run",)], ids=["plain", "under run"])
def test_its_front_end_needs_no_room(world, under):
    world.set("capacity", 1 << 30)
    engine = Engine(world, *under)
    engine("suspend")
    world.set("capacity", 1 * MIB)
    world.ckptscope("resume", "--pid", engine.pid)


@needs_criu
def test_it_is_saved_and_started(card, disk):
    engine = Engine(card, "run", "--direct")
    with closing(Snapshots(card, disk)) as snapshot:
        assert snapshot("save", "s", "--pid", engine.pid, "--stop")["accelerated"]
        engine.popen.wait()
        snapshot.start("s")
        assert get(engine.port) == WHOLE
