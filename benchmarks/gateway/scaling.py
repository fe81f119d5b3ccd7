"""The scheduler's CPU time for ten times the models and waiting requests. Needs no GPU.

One simulated machine has an 80 GiB GPU. Two requests for each model come at once, and all are
served. Each figure is the least of five runs, which alternate between the two sizes.

Usage: python benchmarks/gateway/scaling.py
"""

import time

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.simulation import Request, SimulatedServer, Simulation
from ckptscope.serving.scheduling.state import Limits
from ckptscope.text import GIB, MIB

FEW, MANY = 100, 1000


def cpu_seconds(count: int, gib: int, ram_gib: int) -> float:
    models = (Model(f"m{n}", (), memory=gib * GIB) for n in range(count))
    servers = [SimulatedServer(model, gib * GIB, GIB, 10 * GIB) for model in models]
    limits = Limits(400 * MIB, ram_gib * GIB, has_store=True)
    machine = Simulation(servers, [[80 * GIB]], limits, lambda move: 0.5)
    requests = [Request(f"m{n % count}", 0, 1) for n in range(2 * count)]
    began = time.process_time()
    machine.run(requests)
    assert all(request.wait is not None for request in requests)
    return time.process_time() - began


if __name__ == "__main__":
    print(f"| A model | Host RAM | {FEW} models | {MANY} models | Ratio |")
    for gib, ram_gib in ((18, 512), (44, 512), (44, 100_000)):
        runs = [[cpu_seconds(count, gib, ram_gib) for count in (FEW, MANY)] for _ in range(5)]
        few, many = map(min, zip(*runs, strict=True))
        print(f"| {gib} GiB | {ram_gib} GiB | {few:.2f} s | {many:.2f} s | {many / few:.1f} |")
