"""Off the direct path, a process that holds another's GPU memory could never be restored. So it is
not checkpointed. These run on the stand-in too."""

import json

import pytest

from support.guard import c_api, toggle
from support.operating import UTILITY, pids, states
from support.sharing import APIS, RUN, Ranks, check_shared, close


def start_pair(card, api, under):
    ranks = Ranks(card, under, under)
    return ranks, ranks.share(api, *ranks)


def check_unharmed(ranks, views):
    assert states(*ranks) == ["running"] * len(ranks)
    check_shared(views)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("how", ["plain", "boosted", "run"])
def test_our_clients_refuse(card, how, api):
    if how == "boosted":
        pytest.importorskip("frida")
    ranks, views = start_pair(card, api, RUN if how == "run" else ())
    for each in ranks if how == "boosted" else ():
        card.ckptscope("boost", "--pid", each.pid)
    importer = ["--pid", ranks[1].pid]
    done = card.ckptscope("suspend", *pids(ranks), "--force", "--json", status=1)
    assert f"Process {ranks[1].pid} has imported 4.0 MiB" in done.stderr
    assert json.loads(done.stdout)[1]["code"] == "shared"
    assert "has imported" in card.ckptscope("toggle", *importer, status=1).stderr
    assert card.run([UTILITY, "--toggle", *importer]).returncode == 1
    findings = json.loads(card.ckptscope("doctor", *importer, "--json", status=1).stdout)
    assert [each["check"] for each in findings if each["level"] == "blocker"] == ["shared-memory"]
    check_unharmed(ranks, views)


@pytest.mark.parametrize("api", APIS)
def test_the_shim_refuses_whoever_asks(card, api):
    (ranks, views), call = start_pair(card, api, RUN), c_api(card)
    assert call(ranks[1], "Lock", "Checkpoint", "Unlock") == [0, 801, 0]
    assert toggle(ranks[1]) == (801, "running")
    check_unharmed(ranks, views)


@pytest.mark.parametrize("api", APIS)
def test_once_it_has_closed_its_import_it_is_checkpointed(card, api):
    ranks, (owners, importers) = start_pair(card, api, RUN)
    close(importers, api)
    before = owners.digest()
    for verb in ("suspend", "resume"):
        card.ckptscope(verb, *pids(ranks))
    assert owners.digest() == before


def test_the_doctor_says_when_it_cannot_see(world):
    target = world.start(mib=1)
    world.faults("no-rm")
    findings = json.loads(world.ckptscope("doctor", "--pid", target.pid, "--json").stdout)
    assert [each["level"] for each in findings if each["check"] == "shared-memory"] == ["unknown"]
