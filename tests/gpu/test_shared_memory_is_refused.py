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


@pytest.mark.parametrize("api", APIS)
def test_an_owner_is_not_suspended_from_under_its_importer(card, api):
    ranks, views = start_pair(card, api, RUN)
    done = card.ckptscope("suspend", "--pid", ranks[0].pid, status=1)
    assert f"rocess {ranks[1].pid}" in done.stderr
    assert c_api(card)(ranks[0], "Lock", "Checkpoint", "Unlock") == [0, 801, 0]
    check_unharmed(ranks, views)


def test_without_a_shim_that_is_refused_where_the_owner_can_be_told(world):
    ranks, views = start_pair(world, "descriptor", ())
    refused = world.ckptscope("suspend", "--pid", ranks[0].pid, status=1).stderr
    assert f"Process {ranks[1].pid}, outside the job" in refused
    bystander = world.start(mib=1)
    for verb in ("suspend", "resume"):
        world.ckptscope(verb, "--pid", bystander.pid)
    check_unharmed(ranks, views)


@pytest.mark.parametrize("what", [*APIS, "host"])
def test_the_shim_sees_imports_that_the_kernel_module_does_not_count(card, what):
    """That counts no host memory, and takes an import whose owner has ended for one's own."""
    ranks, api = Ranks(card, RUN, RUN), what if what in APIS else "descriptor"
    _, view = ranks.share(api, *ranks, location="ON_HOST" if what == "host" else "ON_DEVICE")
    ranks[0].popen.kill(), ranks[0].popen.wait()
    assert "has imported" in card.ckptscope("suspend", "--pid", ranks[1].pid, status=1).stderr
    assert c_api(card)(ranks[1], "Lock", "Checkpoint", "Unlock") == [0, 801, 0]
    check_unharmed(ranks[1:], [view])
    close(view, api)
    for verb in ("suspend", "resume"):
        card.ckptscope(verb, "--pid", ranks[1].pid)


def test_a_multicast_object_is_refused(world):
    (rank,) = Ranks(world, RUN)
    rank("call('cuMulticastCreate', byref(h := u64()), None)")
    assert "multicast" in world.ckptscope("suspend", "--pid", rank.pid, status=1).stderr
    rank("release(h.value)")
    world.ckptscope("suspend", "--pid", rank.pid)


def test_the_doctor_says_when_it_cannot_see(world):
    target = world.start(mib=1)
    world.faults("no-rm")
    findings = json.loads(world.ckptscope("doctor", "--pid", target.pid, "--json").stdout)
    assert [each["level"] for each in findings if each["check"] == "shared-memory"] == ["unknown"]
