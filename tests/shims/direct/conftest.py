import pytest

from support.operating import RealGpu


@pytest.fixture(params=["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def card(request):
    """For the tests that run unchanged on the stand-in and on a GPU."""
    if request.param == "stand-in":
        yield request.getfixturevalue("world")
        return
    gpu = RealGpu()
    yield gpu
    gpu.close()
