"""Simulate 1,000 models on 100 GPUs with the real scheduler and placement. Needs no GPU.

There are 25 machines of four 80 GiB GPUs, each with a store and some RAM for images. Every
model has 7B weights, and claims 18, 27 or 44 GiB. The n-th gets 1/n of the first's
requests, which take 2 s on average. Each has been started once before the clock starts.
Moves take the same time however many share a link or a disk.

Usage: python benchmarks/gateway/fleet.py [REQUESTS_PER_SECOND...]
"""

import random
import sys
from statistics import mean, median

from harness import percentile

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.simulation import (
    Request,
    SimulatedServer,
    Simulation,
    skewed_load,
)
from ckptscope.serving.scheduling.state import Limits, Move, Tier
from ckptscope.text import GIB, MIB

STOPPED, STORE, HOST, PARKED, RUNNING = Tier
MODELS, MACHINES, SECONDS, WARM_UP_S = 1000, 25, 600, 2000
CONTEXT, IMAGE = GIB, int(10.5 * GIB)  # the weights pack to 9.5 GiB
# Of a 7B model: by swaps.py on an H100, and the store's by criu_cold_start.py on an H200.
MOVE_S = {
    (RUNNING, PARKED): 0.09,
    (PARKED, RUNNING): 0.39,
    (PARKED, HOST): 0.41,
    (HOST, RUNNING): 0.50,
    (RUNNING, RUNNING): 0.89,  # copying ahead
    (STORE, RUNNING): 5.6,  # a start from a snapshot on a cold disk, which does more
    (STOPPED, RUNNING): 11.2,  # with the weights in the page cache
    (RUNNING, STOPPED): 0.16,
}
TO_STORE_S = 6.9


def cost(move: Move) -> float:
    return TO_STORE_S if move.target == STORE else MOVE_S[move.source, move.target]


def simulate(per_second: float, swap: str, ram_gib: int) -> None:
    chance = random.Random(0)
    sizes = {f"m{n}": chance.choice((18, 27, 44)) * GIB for n in range(MODELS)}
    servers = [
        SimulatedServer(Model(n, (), memory=s, swap=swap), s, CONTEXT, IMAGE)
        for n, s in sizes.items()
    ]
    limits = Limits(400 * MIB, ram_gib * GIB, has_store=True, max_queue=10**6)
    fleet = Simulation(servers, [[80 * GIB] * 4] * MACHINES, limits, cost)
    fleet.run(Request(name, at, 1) for at, name in enumerate(sizes))
    fleet.tally.moves.clear()
    fleet.tally.decision_s.clear()
    requests = list(skewed_load(list(sizes), per_second, SECONDS, 2))
    for request in requests:
        request.arrival += WARM_UP_S
    fleet.run(requests)
    waits = [request.wait for request in requests if request.wait is not None]
    swaps = sum(n for (was, now), n in fleet.tally.moves.items() if was < now)
    rounds = fleet.tally.decision_s
    print(
        f"| {per_second:g} | {swap} | {ram_gib} GiB | {len(waits)} of {len(requests)} | {swaps} "
        f"| {mean(wait == 0 for wait in waits):.0%} "
        + "".join(f"| {percentile(waits, share):.2f} s " for share in (0.5, 0.9, 0.99))
        + f"| {median(rounds) * 1e6:.0f} µs | {sum(rounds) / SECONDS / MACHINES:.3%} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| Per s | swap | RAM | Served | Swaps | At once | Median | 90% | 99% | A round | Core |")
    for rate in map(float, sys.argv[1:] or ("20", "100")):
        for swap, ram_gib in (("direct", 512), ("direct", 256), ("restart", 0)):
            simulate(rate, swap, ram_gib)
