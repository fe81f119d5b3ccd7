import pytest

from support.snapshots import Snapshots


@pytest.fixture
def snapshot(world, disk):
    command = Snapshots(world, disk)
    yield command
    command.close()
