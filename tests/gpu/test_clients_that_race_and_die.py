"""Racing and killed clients on the real driver."""

import pytest

from support import races

pytestmark = pytest.mark.gpu


def test_fifty_rounds_end_with_the_data_verified(gpu):
    run = ("run", "--keep")
    direct = (*races.CKPTSCOPE, *run, "--direct", "--")
    races.play(gpu, [gpu.tenant(64, under=()), gpu.tenant(64, under=direct)], rounds=50, seconds=50)


def test_the_state_is_told_during_a_step(gpu):
    races.watch_a_suspend(gpu, gpu.tenant(2048, under=()))
