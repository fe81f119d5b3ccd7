"""What only a GPU can show of the direct path. Most of tests/shims/direct runs on one too."""

import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ckptscope import Job, Process
from support.direct import PATTERN, Program
from support.standin import CKPTSCOPE, Target

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("direct", [0, 1])
def test_a_free_waits_for_running_kernels(gpu, direct):
    program = Program(gpu, direct=direct)
    program(f"(churn := Churn({PATTERN!r})).stop()")
    busy, idle = program("raw_allocation(8 << 30), allocate(4)")
    program(f"len([churn.launch({busy}, 1 << 30, 0, 0, 1) for _ in range(20)])")
    assert program(f"cuda.cuStreamQuery(None), free({idle}), cuda.cuStreamQuery(None)") == (
        600,
        None,
        0,
    )


@pytest.mark.timeout(400)
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_pytorch_threads_copy_through_500_cycles(gpu):
    under = [*CKPTSCOPE, "run", "--direct", "--keep", "--"]
    target = Target(gpu.popen([*under, sys.executable, Path(__file__).with_name("copier.py")]))
    job, process = Job([target.pid]), Process(target.pid)
    for number in range(500):
        job.suspend(keep_context=number % 5 != 0)
        job.resume()
        moved = process.status().direct.phases["checkpoint"]
        assert moved.total_bytes and not moved.why_not, number
    print("rounds of each thread:", target.ask("rounds"))
    assert target.ask("failures, min(rounds) > 100") == "([], True)"


@pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy")
def test_every_kind_of_copy_crosses_the_pieces_of_an_allocation(gpu):
    gpu.ckptscope("run", "--direct", "--", sys.executable, Path(__file__).with_name("crossing.py"))
