"""TCP connections inside a tree survive a snapshot, and those to the outside do not."""

import socket

import pytest

from ckptscope import Refused, Store
from ckptscope.snapshots import dumping
from support.snapshots import Tied, get, needs_criu

pytestmark = needs_criu


def test_a_worker_still_answers_over_its_connection(world, snapshot):
    server = Tied(world, "worker_over_tcp")
    snapshot("save", "a", "-p", server.pid, "--stop")
    server.popen.wait(30)
    snapshot.start("a")
    assert [get(server.port), get(server.port)] == ["intact", "intact"]


def test_data_on_its_way_arrives_in_each_replica_and_the_outside_is_cut_off(world, snapshot):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        server = Tied(world, "full_queues", outside.getsockname()[1])
        with outside.accept()[0] as line:
            snapshot("save", "a", "-p", server.pid)
            for port in [snapshot.beside("a", server) for _ in range(2)]:
                assert get(port) in ("True, outside: b''", "True, outside: OSError")
            line.sendall(b"hello")
            assert get(server.port) == "True, outside: b'hello'"


def test_nothing_is_stopped_where_connections_cannot_be_kept(world, snapshot, monkeypatch):
    server = Tied(world, "worker_over_tcp")
    monkeypatch.setattr(dumping, "_can_keep_connections", lambda: False)
    with pytest.raises(Refused, match="CAP_NET_ADMIN"):
        Store(snapshot.path).save("a", server.pid, stop=True)
    assert get(server.port) == "intact"


def test_a_connection_that_is_made_during_the_save_is_kept(world, snapshot, monkeypatch):
    server = Tied(world, "worker_over_tcp")
    monkeypatch.setattr(dumping.tree, "talks_to_itself", lambda _: False)
    Store(snapshot.path).save("a", server.pid, stop=True)
    server.popen.wait(30)
    snapshot.start("a")
    assert get(server.port) == "intact"
