"""The channel gives the same answers with today's shim, and with the one in 0.2.0's snapshots."""

import pytest

import ckptscope
from ckptscope.checkpoint.shim import channel, orders, preload, version_1
from ckptscope.checkpoint.shim.codes import Code
from ckptscope.checkpoint.shim.orders import Order
from support import release
from support.direct import Program
from support.standin import MIB


@pytest.fixture(scope="module", params=["today", "0.2.0"])
def library(request, tmp_path_factory):
    if request.param == "today":
        return preload.library()
    return release.build_shim(tmp_path_factory.mktemp("release"))


@pytest.fixture
def program(world, library):
    program = Program(world, {"LD_PRELOAD": f"{library} {world.env['LD_PRELOAD']}"})
    program("allocate(4)")
    return program


def failure(program, *given):
    with pytest.raises(channel.OrderFailed) as caught:
        channel.ask(program.pid, *given)
    return caught.value


@pytest.mark.parametrize("name", ["DANCE", "CKPTSCOPE_DANCE", "PAR", "STORE_DANCE"])
def test_an_unknown_order_fails_and_nothing_of_its_message_is_done(program, name):
    found = failure(program, Order("CKPTSCOPE_KEEP"), Order(name))
    assert found.kind == Code.UNKNOWN and name in str(found)
    assert not channel.ask(program.pid).keep


def test_the_shim_itself_refuses_an_unknown_order(world, monkeypatch):
    program = Program(world)
    monkeypatch.setattr("ckptscope.checkpoint.shim.status.unknown_order", lambda *_: None)
    found = failure(program, Order("CKPTSCOPE_KEEP"), Order("DANCE"))
    assert found.kind == Code.UNKNOWN and not found.status.keep


def test_every_order_of_the_first_protocol_is_still_a_feature(program):
    assert channel.ask(program.pid).features >= version_1.FEATURES


def test_each_kind_of_failure_has_its_code(program, disk):
    assert failure(program, orders.PARK).kind == Code.WRONG_STATE
    assert failure(program, orders.prepare(1 << 50)).kind == Code.NO_ROOM
    assert failure(program, orders.store_choose("/dev/null/store")).kind == Code.FAILED
    assert failure(program, Order("CKPTSCOPE_THREADS", "many")).kind == Code.INVALID
    channel.ask(program.pid, *orders.settings({"CKPTSCOPE_THREADS": "1"}))
    channel.ask(program.pid, Order("CKPTSCOPE_STORE", str(disk)))
    assert failure(program, orders.COPY_AHEAD).kind == Code.UNABLE
    program.do("lock", "park")
    for chunk in (disk / "chunks").rglob("*"):
        if chunk.is_file():
            chunk.unlink()
    assert program.act("unlock")[0]
    assert channel.ask(program.pid).store.code == Code.DAMAGED


def test_orders_that_need_several_messages_are_all_carried_out(program):
    address = program("allocate(2)")
    program.do("lock", "park")
    before = channel.ask(program.pid)
    edits = [orders.patch(address + 500 * i, bytes(500)) for i in range(8)]
    assert channel.ask(program.pid, *edits, Order("CKPTSCOPE_KEEP")).keep and not before.keep
    with pytest.raises(ckptscope.UsageError):
        channel.ask(program.pid, orders.patch(address, bytes(1100)))


def test_a_job_is_suspended_parked_and_stored(program, disk, no_real_gpu):
    job = ckptscope.Job([program.pid])
    for how in ({}, {"keep_context": True}, {"store": disk}):
        job.suspend(**how)
        assert sum(channel.ask(program.pid).direct.away.values()) == 4 * MIB
        job.resume()
        assert program.intact()


def test_a_reply_longer_than_a_pipe_takes_at_once_arrives_whole(world, monkeypatch):
    program = Program(world)
    program("allocate(4)")
    program.cycle()
    program.order(COPY_AHEAD=1)
    program.do("lock", "checkpoint")
    folders = {
        f"CKPTSCOPE_{name}": f"/dev/null/{name}".ljust(799, "x")
        for name in ("SPILL", "STORE", "RECORD")
    }
    sent, send = [], channel._send
    monkeypatch.setattr(channel, "_send", lambda *given: sent.append(given[1]) or send(*given))
    found = channel.ask(program.pid, *orders.settings(folders))
    assert channel.MORE in sent
    assert [found.spill_folder, found.store.folder, found.record_folder] == [*folders.values()]
