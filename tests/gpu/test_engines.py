"""llama.cpp, swapped on the real driver. The `llama-server` on PATH must be built for CUDA."""

import pytest

from ckptscope import Process
from ckptscope.serving.machine import gpus
from support.gateway import Gateway, kill_servers
from support.llama_cpp import TOKENS, answer, client_of, models, needs_llama_cpp

WIDTH = 2048
WEIGHT_BYTES = 7 * WIDTH**2 * 4  # of its one layer

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300), needs_llama_cpp]


@pytest.fixture
def gateway(gpu, tmp_path):
    gpu.folder = tmp_path
    over_half = f"{int(0.55 * gpus.total(gpus.visible()[0]))}"  # so that the two take turns
    pair = models(tmp_path, "ab", WIDTH, memory=over_half, gpus=[0])
    pair["b"]["park"] = False
    gpu.env["GGML_CUDA_DISABLE_FUSION"] = "1"  # or build 7700's answers vary with no swap at all
    yield Gateway(gpu, pair)
    gpu.close()
    kill_servers(tmp_path)


def test_streamed_answers_are_the_same_across_swaps(gateway):
    client = client_of(gateway)
    first = {name: answer(client, name) for name in "ab"}
    assert len(first["a"]) == TOKENS and first["a"] != first["b"]
    for name, tier in [("a", "parked"), ("b", "host")] * 3:
        assert gateway.settled()[name] == tier, gateway.log.read_text()
        assert answer(client, name) == first[name]
        restored = Process(gateway.row(name)["pid"]).status().direct.phases["restore"]
        # A park takes only a part, and that may be zeros.
        assert restored.moved_bytes > WEIGHT_BYTES * 0.7 if tier == "host" else restored.total_bytes
    assert len(gateway.events("swap", **{"from": "stopped"})) == 2
    for swap in gateway.events("swap", to="running")[2:]:
        print(f"{swap['model']} from {swap['from']}: the request waited {swap['waited_s']} s")
