from functools import partial

import pytest

from support.gateway import Gateway, kill_servers


@pytest.fixture
def serve(world):
    """Starts a gateway in the test's stand-in world."""
    yield partial(Gateway, world)
    for popen in world.started:
        popen.kill()
    kill_servers(world.folder)
    if (log := world.folder / "log").exists():
        print(*(line for line in log.read_text().splitlines() if '"request"' not in line[:50]))
