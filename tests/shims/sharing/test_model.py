"""Up to eight ranks share, free and die at random, while clients cycle them and are killed.

SHARING_SEEDS=N tries that many seeds.
"""

import os
import random
import subprocess
import time
from dataclasses import dataclass

import pytest

from ckptscope import Job
from ckptscope.checkpoint.errors import Shared
from ckptscope.checkpoint.host import procfs
from support.operating import pids, settled_states, states
from support.sharing import APIS, DIRECT, Ranks, View, close, free
from support.standin import CKPTSCOPE, wait_for

pytestmark = pytest.mark.usefixtures("no_real_gpu")
MOST_RANKS, MOST_SHARED, STEPS = 8, 10, 60


@dataclass
class Memory:
    api: str
    owner: object
    owners_view: View | None  # None once the owner has freed it
    imports: list[View]
    digest: int
    may_be_lost: bool = False  # its owner died while the job may have been away

    @property
    def views(self):
        return [*filter(None, [self.owners_view]), *self.imports]


class Model:
    def __init__(self, world, seed, store):
        self.world, self.rng, self.store = world, random.Random(seed), store
        self.ranks, self.memories = Ranks(world, *[DIRECT] * 6), []
        self.alive = [*self.ranks]

    def job(self):
        return Job([rank.pid for rank in self.alive])

    def choose(self, things):
        return self.rng.choice(things) if things else None

    def orphans(self):
        return [m for m in self.memories if m.imports and m.owner not in self.alive]

    def spawn(self):
        if len(self.alive) < MOST_RANKS:
            self.alive += self.ranks.add(DIRECT)

    def create(self):
        if len(self.memories) < MOST_SHARED:
            api, owner = self.choose(APIS), self.choose(self.alive)
            where = self.choose(["ON_DEVICE"] * 3 + ["ON_HOST"])
            view = self.ranks.own(owner, api, self.choose([2, 2, 2, 10]), where)
            self.memories.append(memory := Memory(api, owner, view, [], view.digest()))
            for _ in range(self.rng.randint(1, 4)):
                self.lend(memory)

    def lend(self, memory=None):
        if memory := memory or self.choose([m for m in self.memories if m.owners_view]):
            taken = [view.rank for view in memory.views] if memory.api == "legacy" else []
            if importer := self.choose([rank for rank in self.alive if rank not in taken]):
                memory.imports.append(self.ranks.lend(memory.owners_view, memory.api, importer))

    def write(self):
        if memory := self.choose(self.memories):
            (view := self.choose(memory.views)).scribble()
            memory.digest = view.digest()

    def close(self):
        if memory := self.choose([m for m in self.memories if m.imports]):
            close(memory.imports.pop(self.rng.randrange(len(memory.imports))), memory.api)

    def free(self):
        if memory := self.choose([m for m in self.memories if m.owners_view]):
            free(memory.owners_view, memory.api)
            memory.owners_view = None

    def die(self, while_away=False):
        if len(self.alive) < 3:
            return
        self.alive.remove(rank := self.choose(self.alive))
        rank.popen.kill(), rank.popen.wait()
        for memory in self.memories:
            memory.imports = [view for view in memory.imports if view.rank is not rank]
            if memory.owner is rank:
                memory.owners_view, memory.may_be_lost = None, while_away

    def close_orphans(self):
        for memory in self.orphans():
            while memory.imports:
                close(memory.imports.pop(), memory.api)

    def cycle(self):
        how = self.choose([{}, {"keep_context": True}, {"store": self.store}])
        if self.orphans() and "keep_context" not in how:
            with pytest.raises(Shared, match="which has ended"):
                self.job().suspend(**how)
            self.check()
            self.close_orphans()
        self.job().suspend(**how)
        if self.rng.random() < 0.15:
            self.die(while_away=True)
        self.job().resume()

    def kill_a_client(self):
        self.close_orphans()
        verb = self.choose(["suspend", "resume"])
        if verb == "resume":
            self.job().suspend(keep_context=self.rng.random() < 0.5)
        options = ["--keep-context"] if verb == "suspend" and self.rng.random() < 0.5 else []
        log = self.world.folder / f"history.{self.alive[0].pid}"
        self.alive[0].status()
        before = log.stat().st_size
        command = [*CKPTSCOPE, verb, *pids(self.alive), *options]
        client = self.world.popen(command, stderr=subprocess.DEVNULL)
        began = time.monotonic()
        wait_for(lambda: log.stat().st_size > before or time.monotonic() > began + 0.3)
        time.sleep(self.rng.random() ** 3 * 0.1)
        if has_died := self.rng.random() < 0.25:
            self.die(while_away=True)
        client.kill(), client.wait()
        left = {*settled_states(*self.alive)}
        assert has_died or left in ({"running"}, {"parked"}, {"checkpointed"})
        self.job().resume()

    def check(self):
        """No wrong byte, and nobody stranded."""
        assert states(*self.alive) == ["running"] * len(self.alive)
        for memory in self.memories:
            for view in memory.views:
                seen = view.rank(f"digest_unless_lost({view.address}, {view.mib})")
                if seen is None and memory.may_be_lost:
                    memory.imports.remove(view)
                    close(view, memory.api)
                else:
                    assert seen == memory.digest, memory
        self.memories = [memory for memory in self.memories if memory.views]

    def check_nothing_leaks(self):
        for memory in self.memories:
            if memory.owners_view:
                free(memory.owners_view, memory.api)
            for view in memory.imports:
                close(view, memory.api)
        for rank in self.alive:
            wait_for(lambda rank=rank: not rank.status().sharing.exported_bytes)
            sharing = rank.status().sharing
            assert not (sharing.imported_bytes or sharing.lost_bytes or sharing.importers)
            assert not rank("cuda.standin_physicals()")
            opened = [*procfs.descriptors(rank.pid).values()]
            assert sum(to.endswith("nvidiactl") or "ckptscope-shared" in to for to in opened) == 1
            assert sum(to.startswith("socket:") for to in opened) <= 3 + 4 * len(self.alive)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SHARING_SEEDS", 2))))
def test_no_wrong_byte_leak_or_stranded_process(world, tmp_path, seed):
    model = Model(world, seed, tmp_path / "store")
    weights = {"spawn": 2, "create": 6, "lend": 3, "write": 5, "close": 2, "free": 2, "die": 1}
    weights |= {"cycle": 4, "kill_a_client": 3}
    for action in model.rng.choices([*weights], [*weights.values()], k=STEPS):
        print(action)
        getattr(model, action)()
        model.check()
    model.check_nothing_leaks()
