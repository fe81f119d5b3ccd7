"""Instances that can leave piece by piece give up only what a newcomer needs."""

import random

import pytest

from support.simulated import PARKED, RUNNING, Machine, server


def held(machine):
    each = (pool.instance(0) for pool in machine.scheduler.pools.values())
    return {one.name: one.gpu_bytes(one.tier) for one in each}


def test_only_what_is_needed_leaves_and_both_move_at_once():
    machine = Machine(server("a", 55, dead=0), server("b", 55, dead=0))
    assert machine.in_order("ab") == {"a": PARKED, "b": RUNNING}
    assert held(machine) == {"a": 44, "b": 55}
    assert machine.serve(("a", machine.now + 20, 1)) == [1]  # as long as one move takes


def test_a_parked_one_goes_further_down_before_a_running_one_is_touched():
    machine = Machine(*(server(name, 40, dead=0) for name in "abcd"))
    machine.in_order("abc")
    assert held(machine) == {"a": 19, "b": 40, "c": 40, "d": 0}
    machine.in_order("d")
    assert held(machine) == {"a": 2, "b": 17, "c": 40, "d": 40}


def test_caches_that_are_dropped_go_before_anybodys_weights():
    machine = Machine(*(server(name, 40, dead=25) for name in "abcd"))
    machine.in_order("abcd")
    assert held(machine) == {"a": 15, "b": 15, "c": 29, "d": 40}


def test_nobody_overlaps_beside_a_running_one():
    machine = Machine(server("a", 45, dead=0), server("b", 45, dead=0), server("c", 20, pin=True))
    machine.in_order("cab")
    assert machine.serve(("a", machine.now + 20, 1)) == [2]


@pytest.mark.parametrize("seed", range(30))
def test_any_mix_serves_everybody_and_never_overfills(seed):
    pick = random.Random(seed)
    sizes = {name: pick.randrange(10, 95) for name in "abcde"}
    kinds = {name: pick.choice([None, 0, size // 2]) for name, size in sizes.items()}
    servers = [server(name, sizes[name], dead=kinds[name], park=seed % 7 > 0) for name in sizes]
    machine = Machine(*servers, host_ram=pick.choice([25, 1000]), has_store=seed % 2 == 0)
    waits = machine.serve(*((pick.choice("abcde"), at * 1.7, pick.random()) for at in range(80)))
    assert None not in waits
