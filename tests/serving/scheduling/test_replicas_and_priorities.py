import sys

from ckptscope.serving.config.values import Replicas
from ckptscope.serving.scheduling.simulation import Request
from support.simulated import HOST, PARKED, RUNNING, Machine, server


def test_replicas_follow_the_queue_up_to_max_and_back_down_to_min():
    machine = Machine(server("a", 20, replicas=Replicas(1, 3), concurrency=1))
    machine.serve(("a", 5, 1))
    assert machine.tiers("a") == [RUNNING]
    crowd = [Request("a", 10, 5) for _ in range(9)]
    machine.serve(*crowd)
    assert {each.replica for each in crowd} == {0, 1, 2} and max(r.wait for r in crowd) < 15
    assert machine.tiers("a") == [RUNNING, PARKED, PARKED]


def test_replicas_take_different_gpus():
    machine = Machine(server("a", 20, replicas=Replicas(2, 2)), gpus=(100, 100))
    machine.serve(("a", 5, 1))
    assert {each.gpus for each in machine.scheduler.census.live} == {(0,), (1,)}


def test_a_further_replica_sends_no_busy_model_away():
    machine = Machine(server("a", 45, replicas=Replicas(0, 2), concurrency=1), server("b", 45))
    machine.serve(("b", 0, 100), *[("a", 5, 5)] * 4)
    assert [name for _, name, _ in machine.log] == ["b", "a"]


def test_a_conversation_stays_with_its_replica_until_that_one_is_full():
    machine = Machine(server("a", 20, replicas=Replicas(2, 2), concurrency=2))
    machine.serve(("a", 0, 1))
    turns = [Request("a", 10 + at, 0.5, conversation="xy"[at % 3 == 0]) for at in range(12)]
    burst = [Request("a", 30, 1, conversation="x") for _ in range(4)]
    machine.serve(*turns, *burst)
    assert len({(each.conversation, each.replica) for each in turns}) == 2
    assert {each.replica for each in burst} == {0, 1} and not any(each.wait for each in burst)


def test_a_higher_priority_leaves_last():
    machine = Machine(server("high", 45, priority=1), server("low", 45), server("new", 45))
    found = machine.in_order(["high", "low", "new"])
    assert found["high"] == found["new"] == RUNNING and found["low"] in (PARKED, HOST)


def test_a_higher_priority_comes_in_first_but_starves_nobody():
    servers = [server("first", 80), server("low", 80), server("high", 80, priority=1)]
    machine = Machine(*servers, head_start=30)
    busy = [("high", 3 + at, 2) for at in range(200)]
    _, low, high, *_ = machine.serve(("first", 0, 10), ("low", 2, 1), *busy)
    assert 3 + high < 2 + low < 60


def calls_to_serve(models):
    """Counted rather than timed. benchmarks/gateway/scaling.py has the CPU's time."""
    machine = Machine(*(server(f"m{n}", 30) for n in range(models)), host_ram=10**6)
    requests = [Request(f"m{n % models}", 0, 1) for n in range(2 * models)]
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        machine.run(requests)
    finally:
        sys.setprofile(None)
    assert all(each.wait is not None for each in requests)
    return calls


def test_ten_times_the_models_and_requests_take_about_ten_times_the_work():
    assert calls_to_serve(500) < 15 * calls_to_serve(50)
