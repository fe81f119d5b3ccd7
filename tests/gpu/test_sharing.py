"""Real libraries that share GPU memory. Most of tests/shims/sharing runs on a GPU too.

Two ranks on one card need NCCL 2.30.3 or later: CKPTSCOPE_TEST_NCCL names that library.
"""

import os
import statistics
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from ckptscope import Job, Process
from support.sharing import DIRECT, Rank

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent
NCCL = os.environ.get("CKPTSCOPE_TEST_NCCL")
ON_ONE_CARD = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_DEBUG": "INFO",
}


def together(ranks, code):
    for number, rank in enumerate(ranks):
        rank.send(code.format(rank=number))
    return [rank.popen.stdout.readline().strip() for rank in ranks]


@pytest.fixture(params=["CUMEM", "IPC"])
def ranks(request, gpu, tmp_path):
    if not NCCL:
        pytest.skip("needs CKPTSCOPE_TEST_NCCL")
    env = ON_ONE_CARD | {"NCCL_DEBUG_FILE": str(tmp_path / "nccl.%p")}
    env["NCCL_CUMEM_ENABLE"] = str(int(request.param == "CUMEM"))
    command = [*DIRECT, sys.executable, HERE / "nccl_rank.py", NCCL]
    ranks = [*map(Rank, [gpu.popen(command, env) for _ in range(2)])]
    name = ranks[0]("unique_id()").hex()
    together(ranks, f"join(bytes.fromhex({name!r}), {{rank}})")
    assert (
        together(ranks, "all_reduce(2), broadcast(0, 7), broadcast(1, 8)")
        == ["({4}, {7}, {8})"] * 2
    )
    assert f"via P2P/{request.param}" in (tmp_path / f"nccl.{ranks[0].pid}").read_text()
    return ranks


def added_ms(ranks):
    """The ranks take each step at once, so the slowest decides."""
    shared = [rank.status().sharing for rank in ranks]
    assert all(each.imported_bytes and not each.why_not for each in shared), shared
    return (max(s.leave_ns for s in shared) + max(s.return_ns for s in shared)) / 1e6


def report(what, ranks, added, seconds):
    print(
        f"\n{len(added)} {what}, {ranks[0].status().sharing.imported_bytes >> 20} MiB imported: "
        f"{statistics.median(seconds):.3f} s each (most {max(seconds):.3f}), of which sharing "
        f"{statistics.median(added):.1f} ms (most {max(added):.1f})"
    )


def test_nccl_is_parked_in_the_middle_of_an_all_reduce_loop(ranks):
    job, added, seconds = Job([rank.pid for rank in ranks]), [], []
    together(ranks, "(loop := Loop({rank})).name")
    for _ in range(100):
        rounds = ranks[0]("loop.rounds")
        while ranks[0]("loop.is_alive() and loop.rounds") == rounds:
            time.sleep(0.001)
        began = time.monotonic()
        job.suspend(keep_context=True)
        for status in (rank.status() for rank in ranks):
            assert sum(status.direct.away.values()) >= status.sharing.exported_bytes > 0
        job.resume()
        seconds.append(time.monotonic() - began)
        added.append(added_ms(ranks))
    report("parks", ranks, added, seconds)
    results = [rank("loop.stop()") for rank in ranks]
    assert results[0] == results[1] == (True, [], results[0][2]) and results[0][2] > 100


def test_nccl_survives_whole_cycles(ranks):
    """A restored context cannot be preempted. So on one card the ranks must take turns."""
    job, added, seconds = Job([rank.pid for rank in ranks]), [], []
    for number in range(1, 21):
        began = time.monotonic()
        job.suspend()
        job.resume()
        seconds.append(time.monotonic() - began)
        added.append(added_ms(ranks))
        root = number % 2
        assert ranks[root](f"broadcast({root}, {number})") == {number}
        assert ranks[1 - root](f"broadcast({root}, 0)") == {number}
    report("cycles", ranks, added, seconds)


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize("expandable", [False, True], ids=["default", "expandable"])
def test_tensors_go_through_torch_multiprocessing(gpu, expandable):
    env = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    parent = Rank(gpu.popen([*DIRECT, sys.executable, HERE / "tensor_passer.py"], env))
    assert parent("one_round()") == ([1], [1])
    job = Job([parent.pid], tree=True)
    for rounds, keep_context in enumerate((True, False, False), 2):
        job.suspend(keep_context=keep_context)
        status = Process(parent.pid).status()
        assert status.direct.away_bytes >= status.sharing.exported_bytes > 0
        job.resume()
        assert parent("one_round()") == ([*range(rounds, 0, -1)],) * 2
