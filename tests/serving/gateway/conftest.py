import sys

import pytest

from support.gateway import Gateway, kill_servers
from support.standin import ROOT, World


@pytest.fixture(scope="session")
def api_model():
    """Gives the settings of a model that support/api_server.py serves."""
    cmd = [sys.executable, "-S", str(ROOT / "tests" / "support" / "api_server.py"), "${PORT}"]
    return lambda **settings: {"cmd": cmd, "gpus": "none", **settings}


@pytest.fixture(scope="module")
def serve_for_module(standin_libraries, tmp_path_factory):
    """Starts a gateway without a GPU, which the tests of a module share."""
    worlds = []

    def serve(*args, **settings):
        worlds.append(world := World(standin_libraries, tmp_path_factory.mktemp("world")))
        world.faults("no-nvml")
        return Gateway(world, *args, **settings)

    yield serve
    for world in worlds:
        world.close()
        kill_servers(world.folder)
