"""A real llama.cpp server, on the CPU, behind the gateway and the official client."""

import pytest

from support.llama_cpp import TOKENS, answer, client_of, models, needs_llama_cpp
from support.standin import wait_for


@needs_llama_cpp
def test_the_guides_recipe_streams_the_same_answers_after_a_restart(world, serve, tmp_path):
    import openai

    world.faults("no-nvml")
    gateway = serve(models(tmp_path, "ab", 64, ttl=0.2))
    client = client_of(gateway)
    assert [model.id for model in client.models.list()] == ["a", "b"]
    first = answer(client, "a")
    assert len(first) == TOKENS and answer(client, "b") != first
    wait_for(lambda: gateway.row("a")["state"] == "stopped")
    assert answer(client, "a") == first
    assert gateway.ask("/upstream/a/tokenize", {"content": "w1"})["tokens"]
    with pytest.raises(openai.NotFoundError):
        answer(client, "c")
