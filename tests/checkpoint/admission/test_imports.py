"""A process that holds another's GPU memory could never be restored, so it is not checkpointed."""

import json
import socket

import pytest

from support.direct import ALLOCATOR
from support.guard import c_api, toggle
from support.operating import UTILITY, RealGpu, actions, pids, states
from support.standin import CKPTSCOPE, Target

APIS = ["descriptor", "legacy"]
RUN = [*CKPTSCOPE, "run", "--"]


class Pair:
    """A process that owns some memory, and one that has imported it."""

    def __init__(self, card, api, under=()):
        self.card, ends = card, socket.socketpair()
        popens = [card.popen([*under, *ALLOCATOR], pass_fds=[end.fileno()]) for end in ends]
        self.both = self.owner, self.importer = [*map(Target, popens)]
        self.owners = int(self.owner.ask(f"give({ends[0].fileno()}, {api!r})"))
        self.importers = int(self.importer.ask(f"take({ends[1].fileno()})"))
        for end in ends:
            end.close()

    def check_unharmed(self):
        assert states(*self.both) == ["running"] * 2 and self.owner.intact()
        if isinstance(self.card, RealGpu):  # the stand-in shares no contents
            self.owner.ask(f"fill({self.owners}, 'bf16')")
            seen = self.importer.ask(f"read({self.importers}, 64)")
            assert seen == self.owner.ask(f"bytes(blocks[{self.owners}][:64])")
        else:
            assert all("checkpoint" not in actions(self.card, each) for each in self.both)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("how", ["plain", "boosted", "run"])
def test_our_clients_refuse(card, how, api):
    pair = Pair(card, api, RUN if how == "run" else ())
    if how == "boosted":
        pytest.importorskip("frida")
        for each in pair.both:
            card.ckptscope("boost", "--pid", each.pid)
    importer = ["--pid", pair.importer.pid]
    done = card.ckptscope("suspend", *pids(pair.both), "--force", "--json", status=1)
    assert f"Process {pair.importer.pid} has imported 4.0 MiB" in done.stderr
    assert json.loads(done.stdout)[1]["code"] == "shared"
    assert "has imported" in card.ckptscope("toggle", *importer, status=1).stderr
    assert card.run([UTILITY, "--toggle", *importer]).returncode == 1
    findings = json.loads(card.ckptscope("doctor", *importer, "--json", status=1).stdout)
    assert [each["check"] for each in findings if each["level"] == "blocker"] == ["shared-memory"]
    pair.check_unharmed()


@pytest.mark.parametrize("api", APIS)
def test_the_shim_refuses_whoever_asks(card, api):
    pair, call = Pair(card, api, RUN), c_api(card)
    assert call(pair.importer, "Lock", "Checkpoint", "Unlock") == [0, 801, 0]
    assert toggle(pair.importer) == (801, "running")
    pair.check_unharmed()


def test_a_job_that_shares_memory_can_still_be_parked(card):
    pair = Pair(card, "descriptor", [*CKPTSCOPE, "run", "--direct", "--"])
    card.ckptscope("suspend", "--keep-context", *pids(pair.both))
    assert "has imported" in card.ckptscope("suspend", *pids(pair.both), status=1).stderr
    card.ckptscope("resume", *pids(pair.both))
    pair.check_unharmed()


def test_once_it_has_closed_its_import_it_is_checkpointed(world):
    pair = Pair(world, "legacy", RUN)
    pair.importer.ask(f"call('cuIpcCloseMemHandle', u64({pair.importers}))")
    for verb in ("suspend", "resume"):
        world.ckptscope(verb, *pids(pair.both))


def test_the_doctor_says_when_it_cannot_see(world):
    target = world.start(mib=1)
    world.faults("no-rm")
    findings = json.loads(world.ckptscope("doctor", "--pid", target.pid, "--json").stdout)
    assert [each["level"] for each in findings if each["check"] == "shared-memory"] == ["unknown"]
