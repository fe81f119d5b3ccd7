"""What the GPU benchmarks share."""

import statistics
import time
from collections.abc import Sequence

from ckptscope.checkpoint.driver.pipe import Connection
from ckptscope.checkpoint.driver.protocol import Action, Op, command


def act(pid: int, *actions: Action) -> float:
    """Seconds as a bare client sees them. It makes no checks: use it on throwaway processes."""
    with Connection(pid) as connection:
        began = time.perf_counter()
        for action in actions:
            result = connection.ask(command(Op.ACTION, action))[0]
            assert result == 0, f"{action.name} gave {result}"
        return time.perf_counter() - began


def spread(values: Sequence[float], unit: str = "s") -> str:
    return f"{statistics.median(values):.2f} {unit} ({min(values):.2f} to {max(values):.2f})"
