"""One CUDA process, as the doctor found it."""

from typing import NamedTuple

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import ON_GPU, State
from ckptscope.checkpoint.shim.status import ShimStatus


class Examined(NamedTuple):
    client: Client
    state: State
    shim: ShimStatus | None

    @property
    def is_on_gpu(self) -> bool:
        return self.state in ON_GPU
