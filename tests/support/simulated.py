"""One machine on a made-up clock, for the scheduler's tests. Sizes are in small whole units."""

from ckptscope.serving.config import Model
from ckptscope.serving.scheduling.simulation import Request, SimulatedServer, Simulation
from ckptscope.serving.scheduling.state import Limits, Pieces, Tier

STOPPED, STORE, HOST, PARKED, RUNNING = Tier


def server(name, size, image=10, declared=True, dead=None, **settings):
    """With `dead`, the part of it that is a cache to drop, it can leave piece by piece."""
    model = Model(name, (), memory=size if declared else None, **settings)
    return SimulatedServer(model, size, 2, image, None if dead is None else Pieces(size - 2, dead))


class Machine(Simulation):
    """One on which every move takes a second, and none may overfill a GPU or cut a request."""

    def __init__(self, *servers, gpus=(100,), host_ram=1000, **limits):
        super().__init__(servers, [gpus], Limits(1, host_ram, **limits), self.begin)
        self.scheduler, self.log, self.events = self.nodes["0"], [], 0

    def begin(self, move):
        if not move.is_chore:
            self.log.append((self.now, move.model, move.target))
            assert not move.instance.in_flight
        return 1

    def check(self):
        assert self.now < 5000, f"it never comes to rest: {self.log[-9:]}"
        self.events += 1
        assert self.events < 100_000, f"its clock stands still at {self.now}"
        for gpu, total in enumerate(self.scheduler.memory.totals):
            here = [each for each in self.scheduler.census.live if gpu in each.gpus]
            assert sum(map(self.really_held, here)) < total

    def really_held(self, each):
        real = self.servers[each.name]
        tier = each.tier if each.move and each.move.overlaps else max(each.tier, each.heading)
        left = each.pieces.movable if each.pieces else 0
        return {RUNNING: real.size, PARKED: real.context + left}.get(tier, 0)

    def serve(self, *requests):
        requests = [each if isinstance(each, Request) else Request(*each) for each in requests]
        self.run(requests, self.check)
        return [request.wait for request in requests]

    def in_order(self, names):
        self.serve(*((name, self.now + 20 * at, 1) for at, name in enumerate(names, 1)))
        return {name: max(self.tiers(name), default=STOPPED) for name in self.scheduler.pools}

    def tiers(self, name):
        return [each.tier for each in self.scheduler.pools[name].instances.values()]
