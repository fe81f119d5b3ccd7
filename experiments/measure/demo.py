"""The capture that `demo` shows: a live one if there is a GPU, and otherwise a recording."""

import shutil
from pathlib import Path

from ckptscope.analysis.cycles import MODES
from ckptscope.checkpoint.host import nvml
from ckptscope.experiments.measure import cycle
from ckptscope.experiments.measure.cuda import NoGpu
from ckptscope.experiments.measure.driving import Plan, Progress
from ckptscope.files import replacing
from ckptscope.text import GIB

RECORDING = Path(__file__).with_name("demo.ckpt")
_LARGEST = 4 * GIB  # enough to outweigh the fixed costs, and done in half a minute


def capture(output: Path, progress: Progress) -> bool:
    """Returns whether it was measured here."""
    free = [gpu.free_bytes for gpu in nvml.gpus() if gpu.free_bytes is not None]
    size = min(_LARGEST, min(free, default=4 * GIB) // 4)
    try:
        cycle.of_workload(size, Plan(MODES, repeat=3), output, progress)
    except NoGpu:
        with replacing(output) as copy, RECORDING.open("rb") as recorded:
            shutil.copyfileobj(recorded, copy)
        return False
    return True
