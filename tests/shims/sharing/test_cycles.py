"""Memory that processes on the direct path share is still shared after they have been away."""

import pytest

from ckptscope import Job
from support.direct import PATTERN
from support.guard import c_api, toggle
from support.operating import pids, states
from support.sharing import APIS, DIRECT, Ranks, check_shared, close, free
from support.standin import MIB, wait_for


def job_of(ranks):
    return Job([rank.pid for rank in ranks])


def cycle(ranks, **how):
    job_of(ranks).suspend(**how)
    job_of(ranks).resume()


def mutual_pair(card, api):
    ranks = Ranks(card, DIRECT, DIRECT)
    return ranks, [ranks.share(api, *ranks), ranks.share(api, *ranks[::-1])]


@pytest.mark.parametrize("api", APIS)
def test_the_owner_moves_it_once_and_skips_what_is_unchanged(card, api):
    ranks = Ranks(card, DIRECT, DIRECT, DIRECT)
    views = ranks.share(api, *ranks, mib=20)  # cuMemAlloc makes that of several pieces
    expected = check_shared(views)
    for keep_context, changed in ((True, 20), (False, 4), (True, 4)):
        card.ckptscope("suspend", *pids(ranks), *["--keep-context"] * keep_context)
        owner, *importers = (rank.status().direct for rank in ranks)
        assert sum(owner.away.values()) == 20 * MIB and not any(each.away for each in importers)
        assert owner.outcomes["checkpoint"].unchanged_bytes == (20 - changed) * MIB
        card.ckptscope("resume", *pids(ranks))
        expected = check_shared(views, expected)


@pytest.mark.parametrize("api", APIS)
def test_a_store_and_a_park_that_goes_on_to_a_checkpoint(card, disk, api):
    ranks, shared = mutual_pair(card, api)
    before = [check_shared(views) for views in shared]
    for options in (["--store", disk], ["--keep-context", "--free", "2MiB"], ["--keep-context"]):
        card.ckptscope("suspend", *pids(ranks), *options)
        card.ckptscope("suspend", *pids(ranks))
        card.ckptscope("resume", *pids(ranks))
        before = [*map(check_shared, shared, before)]


@pytest.mark.parametrize("api", APIS)
def test_whoever_drives_an_early_unlock_fails_and_can_be_tried_again(card, api):
    (ranks, shared), call = mutual_pair(card, api), c_api(card)
    first, second = ranks
    before = [check_shared(views) for views in shared]
    assert call(first, "Lock", "Checkpoint") == [0, 801]
    assert f"{second.pid}, which is not locked" in first.status().sharing.why_not
    assert call(second, "Lock", "Checkpoint") + call(first, "Checkpoint") == [0, 0, 0]
    assert call(first, "Restore", "Unlock") == [0, 600]
    done = card.ckptscope("resume", "--pid", first.pid, status=1)
    assert f"from process {second.pid}, which is not back yet" in done.stderr
    assert toggle(first) == (600, "locked")
    assert toggle(second) == toggle(first) == (0, "running")
    assert all(map(check_shared, shared, before))


def test_an_importer_that_is_only_locked_gets_the_owners_new_memory(card):
    ranks, call = Ranks(card, DIRECT, DIRECT), c_api(card)
    views = ranks.share("descriptor", *ranks)
    before = check_shared(views)
    assert call(ranks[1], "Lock") + call(ranks[0], "Lock", "Checkpoint") == [0, 0, 0]
    assert call(ranks[1], "Unlock") == [600]
    assert call(ranks[0], "Restore", "Unlock") + call(ranks[1], "Unlock") == [0, 0, 0]
    check_shared(views, before)


def test_descriptors_that_the_program_keeps_lead_to_the_new_memory(card):
    ranks = Ranks(card, DIRECT, DIRECT)
    owner, importer = ranks
    view = ranks.own(owner, "descriptor")
    owner(f"(fd := export(handles[{view.address}])), send_descriptor({ranks.entry}, os.dup(fd))")
    importer(f"release(import_descriptor(fd := receive_descriptor({ranks.exit})))")
    card.ckptscope("suspend", *pids(ranks))
    owner(f"send_descriptor({ranks.entry}, os.dup(fd))")  # it runs, but for its CUDA calls
    card.ckptscope("resume", *pids(ranks))
    (outsider,) = ranks.add(())
    owner(f"send_descriptor({ranks.entry}, os.dup(fd))")
    received = f"receive_descriptor({ranks.exit})"
    sources = [(importer, received), (importer, "fd"), (owner, "fd"), (outsider, received)]
    copies = [view._replace(rank=r, address=r(f"map_descriptor({fd}, 4)")) for r, fd in sources]
    check_shared([view, *copies])


def test_memory_that_is_exported_unmapped_mapped_twice_or_by_its_own_process(card):
    ranks = Ranks(card, DIRECT, DIRECT)
    owner, importer = ranks
    owner(f"send_descriptor({ranks.entry}, export(h := new_handle(4)))")
    theirs = importer(f"map_descriptor(receive_descriptor({ranks.exit}), 4)")
    again = importer(f"map_handle(retain({theirs}), 4 * MIB)")
    simple = ranks.own(owner, "descriptor")
    views = [simple._replace(rank=importer, address=address) for address in (theirs, again)]
    own = [simple, ranks.lend(simple, "descriptor", owner)]
    for _ in range(2):
        before = [check_shared(views), check_shared(own)]
        card.ckptscope("suspend", *pids(ranks))
        card.ckptscope("resume", *pids(ranks))
        assert all(map(check_shared, (views, own), before))
        views.append(simple._replace(address=owner("map_handle(h, 4 * MIB)")))


def test_memory_on_the_host(card):
    ranks = Ranks(card, DIRECT, DIRECT)
    views = ranks.share("descriptor", *ranks, location="ON_HOST")
    expected = check_shared(views)
    for rank, address, _ in views:
        rank(f"call('cuMemSetAccess', u64({address}), u64(4 * MIB), struct.pack('3i', 3, 0, 3), 1)")
    for keep_context in (False, True, False):
        cycle(ranks, keep_context=keep_context)
        by_cpu = "zlib.crc32(ctypes.string_at({}, 4 * MIB))"
        assert {rank(by_cpu.format(address)) for rank, address, _ in views} == {expected}
        expected = check_shared(views, expected)


def test_several_gpus_and_their_access(world, no_real_gpu):
    world.set("devices", 2)
    ranks = Ranks(world, DIRECT, DIRECT)
    ranks[1]("primary(1)")
    legacy, mapped = (ranks.share(api, *ranks) for api in ("legacy", "descriptor"))
    grant = f"u64({mapped[1].address}), u64(4 * MIB), struct.pack('3i', 1, 1, 1), u64(1)"
    ranks[1](f"call('cuMemSetAccess', {grant})")
    rights = f"[access(a, d) for a in {legacy[1].address, mapped[1].address} for d in (0, 1)]"
    assert ranks[1](rights) == [0, 3, 3, 1]
    ranks[1]("(other := primary(1)), primary(0), call('cuCtxEnablePeerAccess', c_void_p(other), 0)")
    cycle(ranks)
    assert ranks[1](rights) == [3, 3, 3, 1]
    check_shared(legacy)


def test_a_legacy_handle_behaves_as_the_drivers(card):
    ranks = Ranks(card, DIRECT, DIRECT)
    owner, importer = ranks
    view = ranks.own(owner, "legacy", mib=20)
    handle = owner(f"legacy_handle({view.address + 15 * MIB})")
    assert handle == owner(f"legacy_handle({view.address})")
    card.ckptscope("suspend", "--pid", owner.pid)
    card.ckptscope("resume", "--pid", owner.pid)
    address, again = importer(f"open_legacy({handle}), open_legacy({handle})")
    span = f"byref(base := u64()), byref(length := u64()), u64({address + 15 * MIB})"
    found = importer(f"call('cuMemGetAddressRange_v2', {span}), base.value, length.value")
    assert found == (None, again, 20 * MIB) and importer(f"retain({address})") == 1
    close(theirs := view._replace(rank=importer, address=address), "legacy")
    check_shared([view, theirs])
    close(theirs, "legacy")
    assert importer(f"cuda.cuIpcCloseMemHandle(u64({address}))") != 0
    opening = f"cuda.cuIpcOpenMemHandle_v2(byref(u64()), LegacyHandle(tuple({handle})), 1)"
    assert owner(opening) == 201
    free(view, "legacy")
    assert importer(opening) == 400


@pytest.mark.parametrize("api", APIS)
def test_what_its_owner_has_freed_lasts_until_the_last_importer_has_gone(card, api):
    ranks = Ranks(card, DIRECT, DIRECT, DIRECT)
    owners, *views = ranks.share(api, *ranks)
    before = check_shared(views)
    free(owners, api)
    card.ckptscope("suspend", *pids(ranks))
    card.ckptscope("resume", *pids(ranks))
    check_shared(views, before)
    close(views[0], api)
    assert ranks[0].status().sharing.exported_bytes == 4 * MIB
    ranks[2].popen.kill()
    wait_for(lambda: not ranks[0].status().sharing.exported_bytes)


@pytest.mark.parametrize("api", APIS)
def test_an_owner_that_dies_while_suspended_strands_nobody(card, api):
    ranks, (lost, kept) = mutual_pair(card, api)
    before = kept[0].digest()
    card.ckptscope("suspend", *pids(ranks))
    ranks[0].popen.kill(), ranks[0].popen.wait()
    survivor = ["--pid", ranks[1].pid]
    card.ckptscope("resume", *survivor)
    assert kept[0].digest() == before
    assert "It has lost 4.0 MiB" in card.ckptscope("status", *survivor).stdout
    copy = f"cuda.cuMemcpyDtoH_v2(byref(u64()), u64({lost[1].address}), u64(8))"
    assert ranks[1](copy) != 0
    close(lost[1], api)
    assert not ranks[1].status().sharing.lost_bytes


def test_a_failed_call_at_any_point_loses_nothing(world, no_real_gpu):
    ranks, shared = mutual_pair(world, "legacy")
    shared.append(ranks.share("descriptor", *ranks, location="ON_HOST"))
    before, call = [check_shared(views) for views in shared], c_api(world)
    names = "Unmap Release ExportToShareableHandle ImportFromShareableHandle Map SetAccess Create"
    for name in (f"cuMem{each}" for each in names.split()):
        for actions in (["Lock"], ["Checkpoint"], ["Restore"], ["Unlock"]):
            world.faults(f"fail-call-{name};", pid=ranks[0].pid)
            for rank in ranks:
                call(rank, *actions)
        if name in ("cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess"):
            assert states(ranks[0]) != ["running"], name
        world.faults(pid=ranks[0].pid)
        job_of(ranks).resume()
        before = [*map(check_shared, shared, before)]


@pytest.mark.parametrize("card", [pytest.param("gpu", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("api", APIS)
def test_graphs_go_on_writing_to_shared_memory(card, disk, api, count):
    ranks = Ranks(card, *[DIRECT] * count)
    views = ranks.share(api, *ranks, mib=20)
    written = []
    for number, (rank, address, mib) in enumerate(views):
        rank(f"(graph := Graph({PATTERN!r}, {address}, {mib}, {number})).run()")
        written.append(views[number - 1].digest())
    assert len({*written}) == count
    for how in ({}, {"keep_context": True}, {"store": disk}):
        cycle(ranks, **how)
        assert {view.digest() for view in views} == {written[-1]}
        for rank, expected in zip(ranks, written, strict=True):
            rank("graph.run()")
            assert {view.digest() for view in views} == {expected}
