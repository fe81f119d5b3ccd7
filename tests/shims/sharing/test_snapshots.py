"""Each replica of a job that shares memory shares its own, and nothing with another replica."""

import subprocess
from types import SimpleNamespace

import pytest

from support.sharing import DIRECT, RING
from support.snapshots import Snapshots, free_port, get, needs_criu
from support.standin import wait_for


@needs_criu
@pytest.mark.parametrize(
    ("api", "count"), [("descriptor", 2), ("legacy", 2), ("descriptor", 4), ("legacy", 4)]
)
def test_a_snapshot_is_started_twice(card, disk, request, api, count):
    def everywhere(number):
        return " ".join([str(number)] * count)

    request.addfinalizer((snapshot := Snapshots(card, disk)).close)
    server = SimpleNamespace(port=free_port())
    pid = card.popen([*DIRECT, *RING, server.port, api, count], stderr=subprocess.DEVNULL).pid
    assert wait_for(lambda: get(server.port), 60) == everywhere(1)
    snapshot("save", "a", "--pid", pid)
    first = snapshot.beside("a", server)
    assert [get(first), get(first)] == [everywhere(2), everywhere(3)]
    replica = snapshot.start("a", f"--port={server.port}=0")
    second = replica["ports"][str(server.port)]
    assert [get(port) for port in (second, server.port, first)] == [*map(everywhere, (2, 2, 4))]
    for verb in ("suspend", "resume"):
        card.ckptscope(verb, "--tree", "--pid", replica["pid"])
    assert [get(second), get(first)] == [everywhere(3), everywhere(5)]
