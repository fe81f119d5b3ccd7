"""The capture that `demo` shows: a live one if there is a GPU, and otherwise a recording."""

import shutil
from pathlib import Path

from ckptscope.checkpoint.host import nvml
from ckptscope.experiments.measure import cycle
from ckptscope.experiments.measure.cuda import NoGpu
from ckptscope.experiments.measure.plan import DIRECT_MODES, STAGING_MODES, CyclePlan, Narrator
from ckptscope.experiments.measure.workload import Data
from ckptscope.files import CAPTURE, replacing
from ckptscope.text import GIB

RECORDING = Path(__file__).with_name("demo.ckpt")
_LARGEST = 4 * GIB  # enough to outweigh the fixed costs, and done in half a minute
_DATA = Data(zeros=0.5, unchanged=0.75)  # like a server: an empty cache, and weights


def capture(output: Path, narrate: Narrator) -> bool:
    """Write the capture, and return whether it was measured here."""
    free = [gpu.free_bytes for gpu in nvml.gpus() if gpu.free_bytes is not None]
    size = min(_LARGEST, min(free, default=4 * GIB) // 4)
    try:
        cycle.of_workload(size, CyclePlan(STAGING_MODES + DIRECT_MODES, 3), output, narrate, _DATA)
    except NoGpu:
        with replacing(output, CAPTURE) as copy, RECORDING.open("rb") as recorded:
            shutil.copyfileobj(recorded, copy)
        return False
    return True
