"""Decoding on the direct path beside a plain run, with and without CUDA graphs.

All four engines of a kind are on the GPU at once, and take turns. Ours are measured fresh, and
again after a park in part, a whole cycle and a whole park.
real_engines.py says how to name the engines.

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
    theirs, mine = map(
        median, zip(*((rate(plain), rate(ours)) for _ in range(ROUNDS)), strict=True)
    )
    print(f"{label}: {mine:.1f} tokens a second against {theirs:.1f}, {mine / theirs - 1:+.1%}")


def main(kind: str) -> None:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        pairs = {
            graphs: [
                stack.enter_context(closing(Engine(kind, folder / "log", 1.1, under, graphs)))
                for under in ((), RUN_DIRECT)
            ]
            for graphs in (True, False)
        }
        for engine in (engine for pair in pairs.values() for engine in pair):
            engine.await_first_token()
            rate(engine)
        for graphs, (plain, ours) in pairs.items():
            label = f"{kind} with{'' if graphs else 'out'} graphs"
            compare(label, plain, ours)
            job = Job([ours.pid], tree=True)
            for move in MOVES:
                job.suspend(**move)
                job.resume()
            compare(f"{label}, after the moves", plain, ours)


if __name__ == "__main__":
    for word in sys.argv[1:] or sys.exit(__doc__):
        main(word)
