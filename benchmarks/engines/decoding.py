"""Decoding on the direct path beside a plain run, with and without CUDA graphs.

Both engines are on the GPU at once, and take turns. Ours has been through a park in part, a whole
cycle and a whole park. real_engines.py says how to name the engines.

Usage: python benchmarks/engines/decoding.py KIND...
"""

import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any

from real_engines import RUN_DIRECT, Engine, prompt

from ckptscope import Job

ROUNDS, TOKENS = 7, 48
MOVES: list[dict[str, Any]] = [{"keep_context": True, "free": "4GiB"}, {}, {"keep_context": True}]


def rate(engine: Engine) -> float:
    times = engine.stream(prompt(3, 16), TOKENS)
    return (TOKENS - 1) / (times[-1] - times[0])


def compare(label: str, plain: Engine, ours: Engine) -> None:
    theirs, mine = zip(*((rate(plain), rate(ours)) for _ in range(ROUNDS)), strict=True)
    shown = (f"{median(r):.1f} ({min(r):.1f} to {max(r):.1f})" for r in (mine, theirs))
    gain = median(mine) / median(theirs) - 1
    print(f"{label}: {' against '.join(shown)} tokens a second, {gain:+.1%}", flush=True)


def move(engine: Engine) -> None:
    job = Job([engine.pid], tree=True)
    for how in MOVES:
        job.suspend(**how)
        job.resume()


def main(kind: str) -> None:
    for graphs in (True, False):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            plain, ours = (
                stack.enter_context(closing(Engine(kind, Path(folder, "log"), 2, under, graphs)))
                for under in ((), RUN_DIRECT)
            )
            for engine in (plain, ours):
                engine.await_first_token()
                rate(engine)
            move(ours)
            compare(f"{kind} with{'' if graphs else 'out'} graphs", plain, ours)


if __name__ == "__main__":
    for word in sys.argv[1:] or sys.exit(__doc__):
        main(word)
