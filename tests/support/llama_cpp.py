"""Real llama.cpp servers with random weights, started by the guide's recipe."""

import os
import re
import shutil

import numpy as np
import pytest
import yaml

from support.standin import ROOT

TOKENS = 12

needs_llama_cpp = pytest.mark.skipif(
    not (shutil.which("llama-server") or os.getenv("CI")), reason="needs llama.cpp"
)


def _write_random_model(path, seed, width):
    import gguf

    words = [b"<unk>", b"<s>", b"</s>", *(b"<0x%02X>" % byte for byte in range(256))]
    kinds = [2, 3, 3, *[6] * 256]
    spoken = [f"▁w{number}".encode() for number in range(200)]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(512)
    writer.add_embedding_length(width)
    writer.add_block_count(1)
    writer.add_feed_forward_length(width)
    writer.add_head_count(width // 32)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(words + spoken)
    writer.add_token_types(kinds + [1] * len(spoken))
    writer.add_token_scores([0.0] * len(words + spoken))
    random = np.random.default_rng(seed)
    for name in ("token_embd", "output"):
        weights = random.normal(size=(len(words + spoken), width)).astype("f4")
        if name == "output":
            weights[: len(words)] = 0  # it speaks only whole words
        writer.add_tensor(f"{name}.weight", weights)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(width, "f4"))
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(
            f"blk.0.{name}.weight", random.normal(0, 1.6 / width**0.5, (width, width)).astype("f4")
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def models(folder, names, width, **settings):
    """The gateway's settings for servers with those names, each with weights of its own."""
    guide = (ROOT / "docs" / "guides" / "engines.md").read_text()
    (recipe,) = yaml.safe_load(re.search(r"```yaml\n(.*?)```", guide, re.S)[1])["models"].values()
    recipe["env"] = {"LLAMA_ARG_THREADS": "1"}
    for seed, name in enumerate(names):
        (folder / name).mkdir()
        _write_random_model(folder / name / "small.gguf", seed, width)
    return {name: recipe | {"cwd": str(folder / name), **settings} for name in names}


def client_of(gateway):
    import openai

    return openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)


def answer(client, name):
    """The tokens of a streamed answer, worked out afresh each time."""
    stream = client.chat.completions.create(
        model=name,
        messages=[{"role": "user", "content": "w1 w2"}],
        max_tokens=TOKENS,
        temperature=0,
        stream=True,
        extra_body={"cache_prompt": False},
    )
    return [text for part in stream if part.choices and (text := part.choices[0].delta.content)]
