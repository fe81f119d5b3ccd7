"""On the direct path, what cannot be brought back is refused while it runs, and goes on working."""

import json
import signal

import pytest

from support.guard import c_api
from support.operating import pids, states
from support.sharing import APIS, DIRECT, RUN, Ranks, check_shared, close
from support.standin import MIB, wait_for


def refusal(card, members):
    done = card.ckptscope("suspend", *pids(members), "--force", "--json", status=1)
    assert "shared" in [each["code"] for each in json.loads(done.stdout)], done.stdout
    assert states(*members) == ["running"] * len(members)
    return done.stderr


def cycle(card, members, *options):
    card.ckptscope("suspend", *pids(members), *options)
    away = [sum(member.status().direct.away.values()) for member in members]
    card.ckptscope("resume", *pids(members))
    return away


@pytest.mark.parametrize("api", APIS)
def test_a_peer_outside_the_job_is_named(card, api):
    ranks = Ranks(card, DIRECT, DIRECT)
    views = ranks.share(api, *ranks)
    for inside, outside in (ranks, ranks[::-1]):
        assert f"with process {outside.pid}, outside the job" in refusal(card, [inside])
        assert cycle(card, [inside], "--keep-context") == [0]
        check_shared(views)
    close(views[1], api)
    assert cycle(card, ranks[:1]) == [4 * MIB]


@pytest.mark.parametrize("under", [(), RUN], ids=["plain", "run"])
def test_an_importer_that_is_not_on_the_direct_path_is_named(card, under):
    ranks = Ranks(card, DIRECT, DIRECT, under)
    views, job = ranks.share("descriptor", *ranks), ranks[:2]
    for members in (job, ranks):
        assert f"process {ranks[2].pid} has imported" in refusal(card, members)
    call = c_api(card)
    assert call(job[1], "Lock") + call(job[0], "Lock", "Checkpoint", "Unlock") == [0, 0, 801, 0]
    assert call(job[1], "Unlock") == [0]
    assert cycle(card, job, "--keep-context") == [0, 0]
    before = check_shared(views)
    close(views.pop(), "descriptor")
    assert cycle(card, job) == [4 * MIB, 0]
    check_shared(views, before)


def test_another_job_on_the_direct_path_is_no_outsider(card):
    ranks = Ranks(card, DIRECT, DIRECT, DIRECT, DIRECT)
    ours, theirs = (ranks.share("descriptor", *job) for job in (ranks[:2], ranks[2:]))
    assert cycle(card, ranks[:2]) == [4 * MIB, 0]
    assert check_shared(ours) and check_shared(theirs)


def test_a_member_that_is_locked_already_is_no_outsider(world):
    ranks = Ranks(world, DIRECT, DIRECT, ())
    views = ranks.share("descriptor", *ranks[:2])
    world.ckptscope("lock", "--pid", ranks[1].pid)
    for verb in ("suspend", "resume"):
        world.ckptscope(verb, *pids(ranks))
    check_shared(views)


def test_the_doctor_and_a_suspend_agree_on_a_launcher_with_several_workers(world, tmp_path):
    launcher = f"""
        : > {tmp_path}/sibling
        (echo 'allocate(4)'; sleep 100) | "$@" > {tmp_path}/sibling &
        until [ "$(wc -l < {tmp_path}/sibling)" = 2 ]; do sleep 0.05; done
        "$@"; exit
    """
    owner, importer = ranks = Ranks(world, ("sh", "-c", launcher, "sh"), ())
    ranks.share("descriptor", *ranks)
    root, cause = ["--pid", owner.popen.pid], f"Process {importer.pid}, outside the job"
    assert cause in world.ckptscope("suspend", *root, "--tree", status=1).stderr
    findings = json.loads(world.ckptscope("doctor", *root, "--json", status=1).stdout)
    assert owner.pid in [each["pid"] for each in findings if cause in each["detail"]]


@pytest.mark.parametrize("blind", ["host", "host-pids"])
def test_an_outsider_that_the_kernel_module_does_not_show(world, blind):
    ranks = Ranks(world, DIRECT, ())
    views = ranks.share("descriptor", *ranks, location="ON_HOST" if blind == "host" else 1)
    world.faults(blind)
    assert "cannot say whether another has" in refusal(world, ranks[:1])
    check_shared(views)


@pytest.mark.parametrize("what", ["plain owner", "small allocation", "plain owner's host memory"])
def test_an_import_whose_owner_is_unknown(card, what):
    ranks = Ranks(card, DIRECT if "small" in what else (), DIRECT)
    api = "legacy" if "small" in what else "descriptor"
    how = {"mib": 1} if "small" in what else {"location": "ON_HOST"} if "host" in what else {}
    views = ranks.share(api, *ranks, **how)
    assert "could never restore" in refusal(card, ranks[1:])
    assert c_api(card)(ranks[1], "Lock", "Checkpoint", "Unlock") == [0, 801, 0]
    check_shared(views)
    close(views[1], api)
    cycle(card, ranks[1:])


@pytest.mark.parametrize("api", APIS)
def test_memory_whose_owner_has_ended_stays_and_can_be_parked_around(card, api):
    ranks = Ranks(card, DIRECT, DIRECT, DIRECT)
    views = ranks.share(api, *ranks)[1:]
    before = check_shared(views)
    ranks[0].popen.kill(), ranks[0].popen.wait()
    assert f"process {ranks[0].pid}, which has ended" in refusal(card, ranks[1:])
    cycle(card, ranks[1:], "--keep-context")
    check_shared(views, before)
    for view in views:
        close(view, api)
    cycle(card, ranks[1:])


def test_a_descriptor_on_its_way(card):
    ranks = Ranks(card, DIRECT, DIRECT)
    view = ranks.own(ranks[0], "descriptor")
    ranks[0](f"send_descriptor({ranks.entry}, export(handles[{view.address}]))")
    assert "is on its way" in refusal(card, ranks)
    address = ranks[1](f"map_descriptor(receive_descriptor({ranks.exit}), 4)")
    assert cycle(card, ranks) == [4 * MIB, 0]
    check_shared([view, view._replace(rank=ranks[1], address=address)])


@pytest.mark.parametrize(
    ("making", "named"),
    [
        ("call('cuMulticastCreate', byref(h := u64()), None), (h := h.value)", "multicast"),
        (
            "call('cuMemExportToShareableHandle', byref(LegacyHandle()), "
            "u64(h := new_handle(2, handle_types=8)), 8, u64(0))",
            "fabric",
        ),
    ],
    ids=["multicast", "fabric"],
)
def test_multicast_and_fabric_memory(world, making, named):
    ranks = Ranks(world, DIRECT)
    ranks[0](making)
    assert named in refusal(world, ranks)
    assert named in world.ckptscope("doctor", *pids(ranks), status=1).stdout
    assert c_api(world)(ranks[0], "Lock", "Checkpoint", "Unlock") == [0, 801, 0]
    assert ranks[0]("release(h)") == 0
    cycle(world, ranks)


def test_too_few_open_files_to_export_again(world):
    ranks = Ranks(world, DIRECT, DIRECT)
    views = ranks.share("legacy", *ranks)
    ranks[0]("(r := __import__('resource')).setrlimit(r.RLIMIT_NOFILE, (160, 160))")
    ranks[0]("[os.dup(0) for _ in range(135 - len(os.listdir('/proc/self/fd')))]")
    assert "limit on open files" in refusal(world, ranks)
    check_shared(views)


def test_a_stopped_peer_holds_nothing_up_for_long(world):
    ranks, call = Ranks(world, DIRECT, DIRECT), c_api(world)
    views = ranks.share("legacy", *ranks)
    ranks[1].popen.send_signal(signal.SIGSTOP)
    assert call(ranks[0], "Lock", "Checkpoint", "Unlock") == [0, 801, 0]
    ranks[1].popen.send_signal(signal.SIGCONT)
    assert cycle(world, ranks) == [4 * MIB, 0]
    check_shared(views)


def test_a_forked_child_does_not_keep_a_dead_importer_alive(world):
    ranks = Ranks(world, DIRECT, DIRECT)
    ranks.share("legacy", *ranks)
    ranks[1]("os.fork() or time.sleep(100)")
    ranks[1].popen.kill()
    wait_for(lambda: not ranks[0].status().sharing.importers)
