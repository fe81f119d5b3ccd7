"""Many cycles of one process, in random modes, at changing sizes, with data that turns to zeros
and back. Every word is checked each time, and the process must not grow.

Usage: python benchmarks/soak.py SPILL_FOLDER [CYCLES [LARGEST_SIZE]]
"""

import random
import sys
import time
from collections import Counter
from pathlib import Path

from timing import act

from ckptscope.checkpoint.driver.protocol import Action
from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import attach, orders, preload, prepare
from ckptscope.checkpoint.shim.options import Options
from ckptscope.experiments.measure.workload import Workload
from ckptscope.text import MIB, parse_size


def footprint(workload: Workload) -> dict[str, int]:
    """After a plain fast cycle at one size, so that two of them can be compared."""
    pid = workload.pid
    workload.resize(8 * MIB)
    attach.shim_status(pid, *orders.settings(Options().settings()))
    act(pid, *Action)
    prepare.await_background(pid)
    prepare.drop_buffer(pid)
    time.sleep(0.2)  # for the driver to close its ends of our last connection
    return {
        "threads": len(procfs.numbered(f"/proc/{pid}/task")),
        "descriptors": len(procfs.numbered(f"/proc/{pid}/fd")),
        "mappings": len(procfs.mappings(pid)),
        "anonymous KiB": procfs.memory_bytes(pid, "RssAnon") >> 10,
        "data KiB": procfs.memory_bytes(pid, "VmData") >> 10,
    }


def main(folder: str, cycles: str = "200", largest: str = "256MiB") -> None:
    rng, limit = random.Random(1), parse_size(largest)
    spill = {"spill": Path(folder), "max_ram": max(64 * MIB, limit * 2 if limit > 128 * MIB else 0)}
    modes = {
        "stock": Options().settings() | {"CKPTSCOPE_FAST": "0"},
        "fast": Options().settings(),
        "three threads": Options(threads=3).settings(),
        "keep": Options(keep=True).settings(),
        "prepared": Options(keep=True).settings(),
        "skip-zeros": Options(skip_zeros=True).settings(),
        "spill": Options(**spill).settings(),
        "skip-zeros and spill": Options(skip_zeros=True, **spill).settings(),
    }
    seen = Counter[str]()
    with Workload(preload.environment({})) as workload:
        first = footprint(workload)
        for _ in range(int(cycles)):
            mode = rng.choice(list(modes))
            if rng.random() < 0.5:
                workload.resize(rng.randrange(1, limit))
            workload.refill(rng.choice((0.0, 0.5, 0.99)))
            attach.shim_status(workload.pid, *orders.settings(modes[mode]))
            if mode == "prepared":  # too small or too large, and perhaps not finished in time
                attach.shim_status(workload.pid, orders.prepare(rng.randrange(1, 4 * limit)))
            act(workload.pid, *Action)
            assert workload.wrong_words() == 0, mode
            out, back = attach.shim_status(workload.pid).outcomes.values()
            assert bool(out.accelerated_bytes and back.accelerated_bytes) == (mode != "stock"), out
            seen.update({mode: 1, "reused": out.reused_buffer, "spilled": bool(out.spilled_bytes)})
            seen["MiB accelerated"] += out.accelerated_bytes // MIB
        last = footprint(workload)
    print(f"{cycles} cycles, no wrong word: {dict(seen)}\nbefore {first}\nafter  {last}")
    assert all(last[key] <= first[key] for key in ("threads", "descriptors"))
    assert last["anonymous KiB"] < first["anonymous KiB"] + 8192


if __name__ == "__main__":
    main(*sys.argv[1:])
