"""Large stretches of memory are written from outside CRIU, and the replica cannot tell."""

import mmap
import os
import random

import pytest

from ckptscope import Store
from ckptscope.checkpoint.host import killing
from ckptscope.snapshots.criu import bulk
from support.snapshots import Tied, get, harmed, needs_criu

WHOLE = "intact True True"


def total(place, pattern):
    return sum(path.stat().st_size for path in place.glob(pattern))


@needs_criu
def test_most_of_the_memory_is_filled_by_us_or_else_by_criu(world, snapshot, monkeypatch):
    server = Tied(world, "large")
    snapshot("save", "a", "-p", server.pid)
    place = snapshot.path / "snapshots" / "a"
    assert total(place, "pages-*") - total(place, "rest-pages-*") > 80 << 20
    assert total(place, "rest-pages-*") > 2 * 40 << 20  # what the fork has from its parent
    replica = snapshot.start("a", f"--port={server.port}=0")
    assert get(replica["ports"][str(server.port)]) == WHOLE and replica["seconds"]["memory"] > 0

    for name in ("pages-1.img", "rest-pages-1.img", "rest-pagemap-*", "bulk"):
        with harmed(next(place.glob(name)), "flipped"):
            assert snapshot.start("a", f"--port={server.port}=0", status=1)["code"] == "damaged"

    monkeypatch.setattr(bulk, "_write", lambda *_: False)  # as under a filter of system calls
    for name in ("LD_LIBRARY_PATH", "STANDIN_DIR"):
        monkeypatch.setenv(name, world.env[name])
    replica = Store(snapshot.path).start("a", ports={server.port: 0}, log=os.devnull)
    try:
        assert get(replica.ports[server.port]) == WHOLE and "memory" not in replica.seconds
    finally:
        killing.kill_trees([replica.pid])


@pytest.mark.parametrize("seed", range(3))
def test_each_page_of_a_run_goes_to_one_side_and_the_kernels_never_to_ours(seed):
    rng, page = random.Random(seed), mmap.PAGESIZE
    for _ in range(200):
        edges = sorted(rng.sample(range(0, 600 * page, page), 8))
        areas = [*zip(edges[::2], edges[1::2], strict=True)]
        kernels = sorted(rng.choices(range(0, 600 * page, page), k=3))
        start, end = sorted(rng.sample(range(0, 600 * page, page), 2))
        pieces = [*bulk._cut(start, end, [*bulk._without(areas, kernels)])]
        pages = [(at, ours) for low, high, ours in pieces for at in range(low, high, page)]
        assert [at for at, _ in pages] == [*range(start, end, page)]
        for at in (at for at, ours in pages if ours):
            assert at not in kernels and any(low <= at < high for low, high in areas)
