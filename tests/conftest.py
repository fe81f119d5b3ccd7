import os
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from ckptscope.checkpoint.host import nvml
from support import standin
from support.operating import RealGpu


def pytest_collection_modifyitems(items):
    if not os.path.exists("/dev/nvidiactl"):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no NVIDIA GPU"))


@pytest.fixture(scope="session", autouse=True)
def own_ledger(tmp_path_factory):
    """Every world has the same GPU UUIDs, so parallel tests must not see each other's claims."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CKPTSCOPE_RUNTIME_DIR", str(tmp_path_factory.mktemp("runtime")))
        yield


@pytest.fixture(scope="session", autouse=True)
def signals_as_on_a_terminal():
    """A shell's background job ignores these, and the programs under test would inherit that."""
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(
                number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            )


@pytest.fixture(scope="session")
def standin_libraries(tmp_path_factory):
    return standin.build(tmp_path_factory.mktemp("standin"))


@pytest.fixture
def world(standin_libraries, tmp_path_factory):
    world = standin.World(standin_libraries, tmp_path_factory.mktemp("world"))
    yield world
    world.close()


@pytest.fixture
def no_real_gpu(monkeypatch):
    """Jobs in this process must not be judged by the machine's own GPUs."""
    monkeypatch.setattr(nvml, "gpus", list)
    monkeypatch.setattr(nvml, "lacks_persistence", bool)


@pytest.fixture
def disk():
    """An empty folder that can take a spill file. /tmp is often in memory; /var/tmp is not."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield Path(folder)


@pytest.fixture(scope="session")
def asan_runtime():
    path = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(path) and not os.environ.get("CI"):
        pytest.skip("needs GCC's sanitizer libraries")
    return path


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    """For the tests that run unchanged on the stand-in and on a GPU."""
    if request.param == "stand-in":
        yield request.getfixturevalue("world")
        return
    gpu = RealGpu()
    yield gpu
    gpu.close()


@pytest.fixture(scope="session")
def s3():
    from support.s3 import S3

    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        yield (server := S3(Path(folder)))
        server.close()
