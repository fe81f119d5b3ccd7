"""The scheduler's decisions, on a made-up clock. Sizes are in small whole units."""

import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from ckptscope.serving.config import Model, Replicas
from ckptscope.serving.scheduling.memory import Reading
from ckptscope.serving.scheduling.placement import Placement, View
from ckptscope.serving.scheduling.scheduler import Scheduler
from ckptscope.serving.scheduling.simulation import Request, skewed_load
from ckptscope.serving.scheduling.state import Limits, Outcome, Plan
from support.simulated import HOST, PARKED, RUNNING, STOPPED, STORE, Machine, server


def test_as_many_stay_as_fit_and_the_least_recently_used_leaves():
    machine = Machine(*(server(name, 32) for name in "abcd"))
    assert machine.in_order("abcad") == {"a": RUNNING, "b": PARKED, "c": RUNNING, "d": RUNNING}


def test_nobody_is_evicted_whose_room_is_not_needed():
    machine = Machine(server("s", 10), server("l", 70), server("n", 60))
    assert machine.in_order("sln") == {"s": RUNNING, "l": PARKED, "n": RUNNING}


def test_a_parked_context_leaves_before_a_running_model_does():
    machine = Machine(server("a", 60), server("b", 60), server("c", 39))
    assert machine.in_order("abc") == {"a": HOST, "b": RUNNING, "c": RUNNING}


def test_sizes_are_learned_when_they_are_not_declared():
    machine = Machine(*(server(name, 45, declared=False) for name in "abc"))
    assert machine.in_order("abc") == {"a": PARKED, "b": RUNNING, "c": RUNNING}


def test_the_way_out_to_host_ram_overlaps_the_way_in():
    machine = Machine(server("a", 60, park=False), server("b", 60, park=False))
    machine.in_order("ab")
    machine.log.clear()
    assert machine.serve(("a", 100, 1)) == [2]
    assert machine.log == [(100, "b", PARKED), (101, "a", RUNNING), (101, "b", HOST)]


@pytest.mark.parametrize(
    ("has_store", "snapshot", "floor"),
    [(True, False, STORE), (False, False, STOPPED), (True, True, STOPPED)],
)
def test_the_coldest_image_leaves_a_full_host(has_store, snapshot, floor):
    servers = [server(name, 60, image=60, snapshot=snapshot) for name in "abcd"]
    machine = Machine(*servers, host_ram=130, has_store=has_store)
    ahead = STORE if floor == STORE else PARKED  # so that d's way out need not wait for a disk
    assert machine.in_order("abcd") == {"a": floor, "b": ahead, "c": PARKED, "d": RUNNING}
    assert sum(each.host for each in machine.scheduler.census.live) <= 130


def test_an_image_known_to_exceed_the_budget_goes_straight_to_the_store():
    machine = Machine(server("a", 60), server("b", 60), host_ram=5, has_store=True)
    machine.in_order("aba")
    machine.log.clear()
    assert machine.in_order("b") == {"a": STORE, "b": RUNNING}
    assert [target for _, name, target in machine.log if name == "a"] == [STORE]


def test_a_model_that_is_mostly_zeros_is_not_stopped_for_its_size():
    machine = Machine(*(server(name, 90) for name in "abcd"), host_ram=35)
    assert machine.in_order("abcd") == {"a": PARKED, "b": PARKED, "c": PARKED, "d": RUNNING}


def test_an_idle_model_leaves_the_gpu_and_later_stops():
    machine = Machine(server("a", 60, ttl=10, stop_after=50))
    machine.serve(("a", 0, 30))
    assert machine.log == [
        (0, "a", RUNNING),
        (41, "a", PARKED),
        (42, "a", HOST),
        (81, "a", STOPPED),
    ]


def test_a_request_in_flight_finishes_and_later_ones_do_not_prolong_the_drain():
    machine = Machine(server("a", 60), server("b", 60))
    assert machine.serve(("a", 0, 20), ("b", 5, 1), ("a", 6, 100)) == [1, 18, 20]


def test_two_busy_models_neither_thrash_nor_starve():
    machine = Machine(server("a", 60), server("b", 60))
    waits = machine.serve(*((name, at / 10, 0.3) for at in range(3000) for name in "ab"))
    swaps = sum(target == RUNNING for _, _, target in machine.log)
    assert 40 < swaps < 55  # a turn is 4 s, and a swap takes 2
    assert max(waits) < 9


def test_a_rare_large_model_is_not_starved_by_busy_small_ones():
    machine = Machine(*(server(name, 30) for name in "abcd"), server("large", 95))
    busy = [(name, at / 5, 0.5) for at in range(500) for name in "abcd"]
    assert machine.serve(("large", 50, 1), *busy)[0] < 15


def test_a_pinned_model_stays_and_one_that_cannot_fit_beside_it_is_refused():
    machine = Machine(server("p", 50, pin=True, ttl=1), server("a", 40), server("b", 60))
    machine.scheduler.preload("p")
    machine.serve(("a", 0, 1), large := Request("b", 10, 1))
    assert large.refusal.code == "no_room" and "Pin fewer" in large.refusal.message
    assert machine.in_order("") == {"p": RUNNING, "a": RUNNING, "b": STOPPED}


def test_a_resident_model_gives_way_and_comes_back():
    machine = Machine(server("r", 60, resident=True, ttl=1), server("a", 60, ttl=10))
    machine.scheduler.preload("r")
    machine.serve(("r", 0, 1), ("a", 10, 1))
    assert [(at, tier) for at, name, tier in machine.log if name == "r"] == [
        (0, RUNNING),
        (10, PARKED),
        (24, RUNNING),
    ]


def test_models_spread_over_gpus_and_one_may_span_them():
    servers = server("a", 60), server("b", 60), server("w", 60, gpus=2), server("n", 30, gpus=(1,))
    machine = Machine(*servers, gpus=(100, 100))
    assert machine.in_order("ab") == {"a": RUNNING, "b": RUNNING, "w": STOPPED, "n": STOPPED}
    assert machine.in_order("wn") == {"a": PARKED, "b": PARKED, "w": RUNNING, "n": RUNNING}
    pools = machine.scheduler.pools.values()
    assert [pool.instance(0).gpus for pool in pools] == [
        (0,),
        (1,),
        (0, 1),
        (1,),
    ]


def test_queues_and_concurrency_are_bounded():
    machine = Machine(server("a", 60, concurrency=2), max_queue=3)
    requests = [Request("a", 0, 5) for _ in range(4)]
    assert machine.serve(*requests) == [1, 1, 6, None] and requests[3].refusal.code == "busy"


def scheduler_with_a_running():
    models = [Model("a", (), memory=40, keep=False), Model("b", (), keep=False)]
    scheduler = Scheduler(models, [100], Limits(1, 1000))
    return scheduler, scheduler.adopt(models[0], (0,), Outcome(RUNNING, size=40), 0, True)


def test_a_crashed_server_restarts_ever_more_slowly():
    (scheduler, a), now, pauses = scheduler_with_a_running(), 0, []
    for _ in range(9):
        scheduler.condemn(a, "It died.", now)
        assert [move.target for move in scheduler.plan(now).moves] == [STOPPED]
        scheduler.finished(a, Outcome(STOPPED), now)
        pauses.append(scheduler.plan(now).wake_at - now)
        if pauses[-1] > 5:
            assert "It died." in scheduler.arrive("a", "request", now).message
        now += pauses[-1]
        assert [move.why for move in scheduler.plan(now).moves] == ["restart"]
        scheduler.finished(a, Outcome(RUNNING), now)
    assert pauses == [0.5, 1, 2, 4, 8, 16, 32, 60, 60]


def test_a_first_start_that_fails_beside_others_gets_one_try_alone():
    (scheduler, _), moves = scheduler_with_a_running(), []
    scheduler.arrive("b", "request", 10)
    while (plan := scheduler.plan(10)).moves:
        (move,) = plan.moves
        moves.append((move.model, move.target))
        failed = Outcome(STOPPED, error="It ended.")
        outcome = failed if move.model == "b" else Outcome(move.target, context=2)
        scheduler.finished(move.instance, outcome, 10)
    assert moves == [("b", RUNNING), ("a", PARKED), ("a", HOST), ("b", RUNNING)]
    assert [(ticket, why.message) for ticket, why in plan.refused] == [("request", "It ended.")]


def test_an_unloaded_server_is_stopped_once_it_is_idle_and_stays_so():
    scheduler, a = scheduler_with_a_running()
    scheduler.arrive("a", "request", 1)
    scheduler.unload("a")
    assert not scheduler.plan(1).moves
    scheduler.leave(a, 2)
    assert [move.target for move in scheduler.plan(2).moves] == [STOPPED]
    scheduler.finished(a, Outcome(STOPPED), 3)
    assert scheduler.plan(3) == Plan()


def test_what_other_programs_hold_is_not_given_away():
    scheduler, a = scheduler_with_a_running()
    scheduler.observe(Reading([10], {a: 45}), list(scheduler.memory.epochs), 1)
    assert scheduler.memory.capacity == [55] and a.size == 45
    stale = list(scheduler.memory.epochs)
    scheduler.arrive("b", "request", 10)
    assert [(move.model, move.target) for move in scheduler.plan(10).moves] == [("a", PARKED)]
    scheduler.finished(a, Outcome(PARKED, context=2), 11)
    scheduler.observe(Reading([10], {}), stale, 11)
    assert scheduler.memory.capacity == [55]


def test_a_withdrawn_request_ends_the_drain_that_it_caused():
    scheduler, a = scheduler_with_a_running()
    scheduler.pools["b"].size = 80
    assert scheduler.arrive("a", "first", 10) is a
    scheduler.arrive("b", "impatient", 10)
    scheduler.plan(10)
    assert scheduler.arrive("a", "second", 11) is None
    scheduler.withdraw("b", "impatient")
    assert scheduler.plan(12).admitted == [("second", a)]


class Unreliable(Machine):
    """A move in ten fails, and either changes nothing or loses the server."""

    def outcome(self, move):
        if self.chance.random() < 0.1:
            tier = self.chance.choice([move.source, STOPPED])
            return Outcome(tier, error="It failed.", no_room=self.chance.random() < 0.5)
        return super().outcome(move)


SERVERS = st.fixed_dictionaries(
    {
        "size": st.integers(5, 99),
        "image": st.integers(1, 90),
        "gpus": st.sampled_from([1, 1, 2, (1,)]),
        "swap": st.sampled_from(["direct", "direct", "staging", "restart"]),
        "park": st.booleans(),
        "keep": st.booleans(),
        "resident": st.sampled_from([False, False, True]),
        "ttl": st.sampled_from([2, float("inf")]),
        "concurrency": st.sampled_from([None, 1]),
        "replicas": st.sampled_from([Replicas(0, 1), Replicas(0, 3), Replicas(2, 2)]),
        "priority": st.sampled_from([0, 0, 5]),
    }
)


@settings(max_examples=120, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
@given(
    st.lists(SERVERS, min_size=2, max_size=9),
    st.integers(1, 400),
    st.booleans(),
    st.sampled_from([None, 0, 3]),
    st.sampled_from([Machine, Unreliable]),
    st.integers(0, 1000),
)
def test_every_request_is_answered_and_nothing_is_overfilled(fields, ram, store, turn, kind, seed):
    servers = [server(str(number), **each) for number, each in enumerate(fields)]
    machine = kind(*servers, gpus=(100, 100), host_ram=ram, has_store=store, turn=turn)
    machine.chance = random.Random(seed)
    requests = list(skewed_load(list(machine.servers), 1, 60, 1, seed))
    machine.serve(*requests)
    assert all(r.wait is not None or (kind is Unreliable and r.refusal) for r in requests)
    assert sum(each.host for each in machine.scheduler.census.live) <= ram


def test_a_request_goes_where_its_model_is_warmest_and_cold_models_spread():
    placement, (a, b, c) = Placement(), (Model(name, ()) for name in "abc")
    for node, tiers in {"x": {"a": HOST}, "y": {"a": PARKED}, "z": {}}.items():
        placement.update(node, View(tiers, frozenset(), (100,)))
    placement.update("no gpu", View({}, frozenset(), ()))
    assert [placement.choose(model) for model in (a, b, c, b)] == ["y", "x", "z", "x"]
    assert (placement.spares("x"), placement.spares("y")) == (["a"], [])
    placement.remove("y")
    assert placement.choose(a) == "x"
    placement.update("x", View({}, frozenset("b"), (100,)))
    assert placement.choose(b) == "z"
