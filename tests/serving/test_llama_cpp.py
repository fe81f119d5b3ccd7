"""A real llama.cpp server, on the CPU, behind the gateway and the official client."""

import os
import re
import shutil

import numpy as np
import pytest
import yaml

from support.standin import ROOT, wait_for

WIDTH = 64


def write_random_model(path, seed):
    import gguf

    words = [b"<unk>", b"<s>", b"</s>", *(b"<0x%02X>" % byte for byte in range(256))]
    kinds = [2, 3, 3, *[6] * 256]
    spoken = [f"▁w{number}".encode() for number in range(200)]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(2)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words + spoken)
    writer.add_token_types(kinds + [1] * len(spoken))
    writer.add_token_scores([0.0] * len(words + spoken))
    random = np.random.default_rng(seed)
    for name in ("token_embd", "output"):
        weights = random.normal(size=(len(words + spoken), WIDTH)).astype("f4")
        if name == "output":
            weights[: len(words)] = 0  # it speaks only whole words
        writer.add_tensor(f"{name}.weight", weights)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, "f4"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(
            f"blk.0.{name}.weight", random.normal(0, 0.2, (WIDTH, WIDTH)).astype("f4")
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.skipif(not (shutil.which("llama-server") or os.getenv("CI")), reason="needs llama.cpp")
def test_the_guides_recipe_streams_the_same_answers_after_a_restart(world, serve, tmp_path):
    import openai

    guide = (ROOT / "docs" / "guides" / "engines.md").read_text()
    (recipe,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", guide, re.S)[1])["models"].values()
    models = {}
    for seed, name in enumerate("ab"):
        (folder := tmp_path / name).mkdir()
        write_random_model(folder / "small.gguf", seed)
        models[name] = recipe | {"cwd": str(folder), "ttl": 0.2, "env": {"LLAMA_ARG_THREADS": "1"}}
    world.faults("no-nvml")
    gateway = serve(models)
    client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)

    def answer(name):
        messages = [{"role": "user", "content": "w1 w2"}]
        stream = client.chat.completions.create(
            model=name, messages=messages, max_tokens=12, temperature=0, stream=True
        )
        return [text for part in stream if part.choices and (text := part.choices[0].delta.content)]

    assert [model.id for model in client.models.list()] == ["a", "b"]
    first = answer("a")
    assert len(first) == 12 and answer("b") != first
    wait_for(lambda: gateway.row("a")["state"] == "stopped")
    assert answer("a") == first
    assert gateway.ask("/upstream/a/tokenize", {"content": "w1"})["tokens"]
    with pytest.raises(openai.NotFoundError):
        answer("c")
