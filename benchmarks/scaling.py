"""The sweep behind docs/performance.md: every mode at 8 GiB, and few and many cores from 64 MiB to
48 GiB, in one process. It takes five minutes, and prints what `ckptscope sweep --json` does.

Usage: python benchmarks/scaling.py > sweep.json
"""

import json
import sys

from ckptscope.experiments.measure import sweep
from ckptscope.text import GIB, MIB

ALL = sweep.all_cores()
GRIDS = (
    sweep.Grid([64 * MIB, GIB], ["stock", "fast"], [2, 4]),
    sweep.Grid([64 * MIB, GIB], ["stock", "fast", "prepared", "floor"], [ALL]),
    sweep.Grid([8 * GIB], ["stock", "huge-pages", "article", "fast", "prepared", "floor"], [ALL]),
    sweep.Grid([8 * GIB], ["fast"], [2, 4]),
    sweep.Grid([48 * GIB], ["stock", "fast", "prepared", "floor"], [ALL]),
    sweep.Grid([48 * GIB], ["fast"], [2, 4]),
)

if __name__ == "__main__":
    runs = [run for grid in GRIDS for run in grid.runs()]
    print(json.dumps(sweep.run(runs, lambda line: print(line, file=sys.stderr)).as_json()))
