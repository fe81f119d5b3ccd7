"""Several clients issue random commands at overlapping jobs, on a card too small for all.

Clients are killed, the driver fails steps, and members die. The model is the stand-in driver's own
history of each process. The commands follow from the seed; how they interleave does not.

MODEL_OPERATIONS and MODEL_SEED make the run longer, or different.
"""

import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ckptscope import NoProcess
from support.clients import Clients
from support.operating import pids, settled_states
from support.standin import MIB

OPERATIONS = int(os.environ.get("MODEL_OPERATIONS", "180"))
SEED = int(os.environ.get("MODEL_SEED", "1"))
CLIENTS, ROUND = 3, 60
KINDS = ("plain", "plain", "plain", "fast", "direct", "direct")
FOOTPRINT = 6.5 * MIB
FAULTS = ("fail-lock", "long-kernel", "fail-checkpoint", "fail-restore", "flaky-unlock")
DELAYS = ("hold-allocation", "hold-allocation", "hold-checkpoint")  # which widen the races
DEATHS = ("die-lock", "die-checkpoint", "die-restore", "die-unlock")
# These processes are so small that the usual margin would hide a wrong admission.
SETUP = "from ckptscope.checkpoint.admission import gpuroom; gpuroom.MARGIN = 1 << 17"
BARRIER = """
job = ckptscope.Job({pids})
with job.locked(2000):
    job.suspend(2000)
    if {fails}:
        raise ckptscope.Error("another host failed")
"""


class Card:
    def __init__(self, world):
        self.world, self.tally = world, Counter()
        self.clients = [Clients(world, SETUP) for _ in range(CLIENTS)]
        world.set("capacity", 1 << 30)
        self.targets = [self.start(kind) for kind in KINDS]

    def start(self, kind):
        under = {"plain": (), "fast": ("run",), "direct": ("run", "--direct")}[kind]
        target = self.world.start(*under, mib=2)
        self.must("suspend", "--pid", target.pid)
        return target

    def must(self, *arguments):
        done = self.clients[0].run(*arguments, "--json")
        assert done.status == 0, done.out

    def history(self, pid):
        """Each entry is the time, the state and the driver's result."""
        text = (self.world.folder / f"history.{pid}").read_text()
        lines = [[*map(int, line.split())] for line in text.split("\n")[:-1]]
        whole = max(held for _, _, held, _ in lines)
        names = ("running", "locked", "checkpointed")
        return [
            (time, "parked" if state == 1 and held < whole - MIB else names[state], result)
            for time, state, held, result in lines
        ]

    def check_was_true(self, claimed, done):
        """At some instant of the command, every process was in the state that it reported."""
        histories = {pid: self.history(pid) for pid in claimed}
        changes = (time for history in histories.values() for time, _, _ in history)
        instants = [done.began_ns, *(t for t in changes if done.began_ns < t < done.ended_ns)]

        def state_at(instant, pid):
            return next(state for t, state, _ in reversed(histories[pid]) if t <= instant)

        seen = [{pid: state_at(instant, pid) for pid in claimed} for instant in instants]
        assert claimed in seen, (done, seen)

    def operate(self, client, dice):
        job = dice.sample(self.targets, dice.choice((1, 1, 2, 2, 3)))
        verb = dice.choice(
            ("suspend", "resume") * 4 + ("toggle", "toggle", "park", "park", "barrier")
        )
        kill = {}
        if dice.random() < 0.1:
            kill = {"at_message": dice.randrange(45 * len(job))}
        elif dice.random() < 0.03:
            kill = {"after_s": dice.uniform(0, 0.05)}
        fault = dice.choice(FAULTS if dice.random() < 0.93 else DEATHS) * (dice.random() < 0.12)
        if fault:
            self.world.faults(fault, pid=job[0].pid)
        elif dice.random() < 0.4:
            self.world.faults(dice.choice(DELAYS), pid=job[0].pid)
            threading.Timer(0.08, self.world.faults, kwargs={"pid": job[0].pid}).start()
        timeout = ["--timeout", 30 if fault == "long-kernel" else 5000]
        options = [*timeout, *["--sequential"] * (dice.random() < 0.2), "--json"]
        if verb == "barrier":
            code = BARRIER.format(pids=[t.pid for t in job], fails=dice.random() < 0.5)
            done = client.run(code=code, **kill)
        elif verb == "toggle" and fault != "long-kernel":  # which has no deadline
            done = client.run(verb, *pids(job[:1]), "--json", **kill)
        elif verb == "park":
            direct = dice.sample(self.targets[-2:], dice.choice((1, 2)))
            done = client.run("suspend", "--keep-context", *pids(direct), *options, **kill)
        else:
            verb = "resume" if verb == "resume" else "suspend"
            done = client.run(verb, *pids(job), *options, **kill)
        if fault:
            self.world.faults(pid=job[0].pid)
        self.judge(verb, done)

    def judge(self, verb, done):
        assert done.status in (0, 1) or done.was_killed, done.out
        if done.was_killed or verb == "barrier":
            self.tally["killed" if done.was_killed else verb] += 1
            return
        rows = done.json if isinstance(done.json, list) else [done.json]
        for row in (row for row in rows if row.get("state") == "exited"):
            assert next(t for t in self.targets if t.pid == row["pid"]).popen.wait(10)
        if done.status:
            codes = [row["code"] for row in rows if row["code"]]
            assert codes, done.out
            self.tally[codes[0]] += 1
            return
        self.tally[verb] += 1
        goals = {
            "suspend": ["checkpointed"],
            "resume": ["running"],
            "park": ["parked", "checkpointed"],
        }
        assert all(row["state"] in goals.get(verb, ["running", "checkpointed"]) for row in rows)
        self.check_was_true({row["pid"]: row["state"] for row in rows}, done)

    def play_round(self, number):
        def play(index):
            dice = random.Random(f"{SEED} {number} {index}")
            for _ in range(ROUND // CLIENTS):
                self.operate(self.clients[index], dice)

        self.world.set("capacity", int(4.3 * FOOTPRINT))
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(play, range(CLIENTS)))
        for timer in threading.enumerate():
            if isinstance(timer, threading.Timer) and timer.function == self.world.faults:
                timer.join()

    def inspect(self):
        """Nobody is locked, ruined or wrong. The dead are replaced, and all end up suspended."""
        for target in self.targets:
            with suppress(NoProcess):
                (state,) = settled_states(target)
                assert state in ("running", "checkpointed", "parked"), self.history(target.pid)[-9:]
            assert all(result != 2 for _, _, result in self.history(target.pid))
        self.world.set("capacity", 1 << 30)
        for index, target in enumerate(self.targets):
            done = self.clients[0].run("resume", "--pid", target.pid, "--json")
            if target.popen.poll() is None:
                assert settled_states(target) == ["running"] and target.intact(), done
                self.must("suspend", "--pid", target.pid)
            # The stand-in has only so many places for clients that were killed while connecting.
            is_worn = (
                target.popen.poll() is None and len(os.listdir(f"/proc/{target.pid}/fd")) > 300
            )
            if is_worn or target.popen.poll() is not None:
                self.tally["replaced" if is_worn else "deaths"] += 1
                with target.popen:
                    target.popen.kill()
                self.targets[index] = self.start(KINDS[index])
            else:
                os.truncate(self.world.folder / f"commands.{target.pid}", 0)


@pytest.mark.timeout(120 + OPERATIONS)
def test_no_process_is_lost_or_stranded_and_each_success_was_true(world):
    card = Card(world)
    for number in range(rounds := -(-OPERATIONS // ROUND)):
        card.play_round(number)
        card.inspect()
    print(f"{rounds * ROUND} operations:", dict(card.tally.most_common()))
    assert all(card.tally[each] for each in ("suspend", "resume", "park", "killed", "no_room"))
