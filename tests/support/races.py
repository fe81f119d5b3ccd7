"""Clients that race and are killed, the same for the stand-in and for a GPU."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from ckptscope import Process
from ckptscope.checkpoint.host import procfs
from support.clients import Clients
from support.operating import pids, ps, settled_states
from support.standin import CKPTSCOPE


def play(card, targets, rounds, seconds):
    """In each round two clients start together, and one is killed within its first step or so."""
    dice, tally, began = random.Random(1), Counter(), time.monotonic()
    victim, survivor = Clients(card), Clients(card)
    job = [*pids(targets), "--timeout", 30_000, "--json"]
    timed = [survivor.run(verb, *job) for verb in ("suspend", "resume")]
    print("A calm suspend and resume:", *(done.json for done in timed), sep="\n", flush=True)
    assert [done.status for done in timed] == [0, 0]
    quickest_s = min(done.json[0]["seconds"] for done in timed)
    descriptors = [len(procfs.descriptors(target.pid)) for target in targets]
    states = ["running"] * len(targets)
    for number in range(1, rounds + 1):
        verb = "suspend" if states[0] == "running" else "resume"
        other = verb if dice.random() < 0.8 else dice.choice(("suspend", "resume"))
        # Half the kills fall on the locks, which are over within milliseconds.
        after_s = dice.uniform(0, quickest_s if number % 2 else min(quickest_s, 0.03))
        with ThreadPoolExecutor(1) as pool:
            doomed = pool.submit(victim.run, verb, *job, after_s=after_s)
            time.sleep(dice.uniform(0, 0.01))
            # Now and then nobody follows, and the guardian alone must put things right.
            done = survivor.run(
                *(("state", *pids(targets[:1])) if number % 3 == 0 else (other, *job))
            )
        assert done.status == 0, (number, done.out)
        states = settled_states(*targets)
        assert set(states) in ({"running"}, {"checkpointed"}), (number, states)
        tally.update(["killed" if doomed.result().was_killed else "in time", f"ended {states[0]}"])
        if states[0] == "running":
            assert all(target.intact() for target in targets), number
        if (elapsed := time.monotonic() - began) > seconds or number % 10 == 0:
            print(f"{number} rounds in {elapsed:.1f} s: {dict(tally)}", flush=True)
        if elapsed > seconds:
            break
    assert survivor.run("resume", *job).status == 0
    assert all(target.intact() for target in targets)
    after = [len(procfs.descriptors(target.pid)) for target in targets]
    print(f"The data is intact. Descriptors: {descriptors} before, {after} after.")
    assert number == rounds, "it ran out of time"
    assert tally["killed"]


def watch_a_suspend(card, target, meanwhile=lambda seen: None):
    """Ask for the state all through a suspend."""
    client, seen, slowest_s = card.popen([*CKPTSCOPE, "suspend", "--pid", target.pid]), [], 0
    while client.poll() is None:
        began = time.monotonic()
        seen.append(Process(target.pid).state())
        slowest_s = max(slowest_s, time.monotonic() - began)
        meanwhile(seen)
        time.sleep(0.01)
    print(f"Seen: {dict(Counter(seen))}. The slowest answer took {slowest_s:.2f} s.")
    print(ps(card, [target]))
    card.ckptscope("resume", "--pid", target.pid)
    assert "checkpointing" in seen and target.intact()
