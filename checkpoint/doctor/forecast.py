"""Rough times for a checkpoint and a restore, from rates seen on one H200 host."""

from ckptscope.checkpoint.doctor.finding import Finding, ok
from ckptscope.checkpoint.host import nvml
from ckptscope.text import GIB, size

# Seconds, and GiB/s. Hosts vary by a factor of two.
_TEARDOWN_S, _CONTEXT_S = 0.1, 0.2
_STOCK_FAULT, _STOCK_COPY, _STOCK_UNMAP = 2.5, 7.0, 20.0
_BEST_FAULT, _COPY_PER_CORE = 20.0, 3.5
_LANE = {3: 0.92, 4: 1.83, 5: 3.67}
_SHARE_OF_LINK = 0.55


def times(image: int, cores: int, setup: nvml.Setup | None) -> Finding:
    gib = image / GIB
    generation, width = (setup and setup.generation) or 4, (setup and setup.width) or 16
    link = _LANE[min(max(generation, 3), 5)] * width * _SHARE_OF_LINK
    stock = gib / min(_STOCK_COPY, link)
    fast = gib / min(max(_COPY_PER_CORE * cores, _STOCK_COPY), link)
    fault = gib / min(_STOCK_FAULT * cores, _BEST_FAULT)
    return ok(
        "times",
        f"An estimate for {size(image)}, checkpoint + restore: stock "
        f"{gib / _STOCK_FAULT + stock + _TEARDOWN_S:.1f} + "
        f"{stock + gib / _STOCK_UNMAP + _CONTEXT_S:.1f} s, accelerated "
        f"{fault + fast + _TEARDOWN_S:.1f} + {fast + _CONTEXT_S:.1f} s. It can be off by a factor "
        "of two; `ckptscope cycle --compare` measures.",
    )
