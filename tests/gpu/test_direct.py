"""What only a GPU can show of the direct path. Most of tests/shims/direct runs on one too."""

import pytest

from support.direct import PATTERN, Program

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
