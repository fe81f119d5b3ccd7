"""An engine gives up its cache when asked, and only when that cannot change an answer."""

import pytest

from ckptscope import Job, Refused
from ckptscope.checkpoint.shim import cache
from ckptscope.checkpoint.shim.plugin.ckptscope_cache import dropping
from support.direct import Program
from support.standin import MIB

KNOWN = {"vllm": "0.26.0+cu130", "sglang": "0.5.17"}


@pytest.fixture(params=KNOWN)
def start(request, world, tmp_path):
    def start(version=KNOWN[request.param], workers=1):
        (folder := tmp_path / f"{request.param}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {request.param}\nVersion: {version}\n")
        program = Program(world, cache.with_plugin({"PYTHONPATH": str(tmp_path)}), keep=1)
        arguments = f"{request.param!r}, (kv := allocate(8)), 8 * MIB, {workers}"
        program(f"allocate(4), (engine := __import__('engine_doubles').start({arguments})).flushes")
        return program

    return start


def test_the_cache_is_dropped_when_asked_and_only_until_the_next_request(world, start):
    program = start()
    assert program.cycle()[0].dropped_bytes == 0
    assert "kept" not in world.ckptscope("suspend", "--drop-cache", "--pid", program.pid).stderr
    assert program.order().host_bytes == 4 * MIB
    Job([program.pid]).resume()
    program("went(kv, 0, 8 * MIB)")
    assert program.intact() and program("engine.flushes") == 1
    Job([program.pid]).drop_cache()
    program("engine.serve_a_request(), fill(kv, 'random')")
    assert program.cycle(park=True)[0].dropped_bytes == 0


def test_a_cache_in_use_is_kept(start):
    program = start()
    program("setattr(engine, 'is_busy', True), engine.serve_a_request()")
    with pytest.raises(Refused, match="requests are using it"):
        Job([program.pid]).drop_cache()
    assert program.cycle()[0].dropped_bytes == program("engine.flushes") == 0


@pytest.mark.parametrize(
    ("how", "why"), [({"version": "9.1"}, "not 9.1"), ({"workers": 2}, "workers|several")]
)
def test_an_engine_that_is_not_understood_is_left_alone(start, how, why):
    program = start(**how)
    with pytest.raises(Refused, match=why):
        Job([program.pid]).drop_cache()
    assert program("engine.serve_a_request()") and program.cycle()[0].dropped_bytes == 0


def test_without_the_plugin_the_suspend_says_so_and_goes_on(world):
    program = Program(world)
    done = world.ckptscope("suspend", "--drop-cache", "--pid", program.pid)
    assert "cache plugin" in done.stderr and "checkpointed" in done.stdout


def test_buffers_that_touch_are_marked_as_one():
    ranges = {(10, 5), (0, 4), (15, 3), (18, 1), (20, 2)}
    assert dropping.joined(ranges) == [(0, 4), (10, 9), (20, 2)]
