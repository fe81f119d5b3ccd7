"""Ranks whose kernels wait for each other are locked all at once, or not at all."""

import threading
import time

import pytest

from ckptscope import Job
from ckptscope.checkpoint.errors import TimedOut
from support.operating import actions, states
from support.sharing import DIRECT, Ranks, check_shared
from support.standin import wait_for

pytestmark = pytest.mark.usefixtures("no_real_gpu")


def start(world, count):
    ranks = Ranks(world, *[DIRECT] * count)
    counters = ranks.share("legacy", *ranks, mib=2)
    ranks[0](f"write({counters[0].address}, bytes(8))")
    assert states(*ranks) == ["running"] * count
    return ranks, counters, Job([rank.pid for rank in ranks])


def test_a_rank_that_waits_for_a_locked_one_is_tried_again(world):
    ranks, counters, job = start(world, 2)
    ranks[1](f"call('cuLaunchMeeting', u64({counters[1].address}), u64(2))")

    def join_once_let_go():
        wait_for(lambda: "unlock" in actions(world, ranks[0]))
        ranks[0](f"call('cuLaunchMeeting', u64({counters[0].address}), u64(2))")

    (joining := threading.Thread(target=join_once_let_go)).start()
    job.suspend(timeout_ms=20_000)
    joining.join()
    assert actions(world, ranks[0])[:3] == ["lock", "unlock", "lock"]
    job.resume()
    check_shared(counters)


def test_ranks_in_a_loop_of_collectives_are_parked_again_and_again(world):
    ranks, counters, job = start(world, 3)
    for number, (rank, address, _) in enumerate(counters):
        rank(f"rng.seed({number}), (loop := Meetings({address}, 3, 0.02)).name")
    for number in range(10):
        done = ranks[0]("loop.rounds")
        wait_for(lambda done=done: ranks[0]("loop.rounds") > done)
        job.suspend(keep_context=number % 3 != 0, timeout_ms=60_000)
        job.resume()


def test_the_tries_end_at_the_deadline_with_all_running(world):
    ranks, counters, job = start(world, 2)
    ranks[1](f"call('cuLaunchMeeting', u64({counters[1].address}), u64(2))")
    began = time.monotonic()
    with pytest.raises(TimedOut, match="as it was before"):
        job.suspend(timeout_ms=1000)
    assert time.monotonic() - began < 10 and states(*ranks) == ["running"] * 2
    assert actions(world, ranks[0]).count("lock") > 1
