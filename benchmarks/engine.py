"""A program shaped like a serving engine, for serving.py. It knows nothing of ckptscope.

A parent with no CUDA context spawns a worker, which has a 7B Llama shape with random weights, a
used KV cache, a CUDA graph, expandable segments, pinned memory and a one-rank NCCL group.
The parent passes each line that it reads ("logits" or "throughput") on, and prints the answer.

Usage: python benchmarks/engine.py LAYERS nccl|no-nccl
"""

import hashlib
import json
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

WIDTH, HEADS, HIDDEN, VOCABULARY = 4096, 32, 11008, 32000
BATCH, CONTEXT = 8, 512


def build(layers: int, context: int = CONTEXT) -> tuple[Callable[[], Any], Any]:
    """One decoding step, and the tokens that it reads."""
    import torch
    from torch.nn import functional as f

    def random(*shape: int, scale: float = 0.02) -> Any:
        return torch.randn(*shape, device="cuda", dtype=torch.bfloat16).mul_(scale)

    embedding, head = random(VOCABULARY, WIDTH, scale=1), random(VOCABULARY, WIDTH)
    shapes = [(3 * WIDTH, WIDTH), (WIDTH, WIDTH), (2 * HIDDEN, WIDTH), (WIDTH, HIDDEN)]
    weights = [[random(*shape) for shape in shapes] for _ in range(layers)]
    cache = [random(2, BATCH, HEADS, context, WIDTH // HEADS, scale=1) for _ in range(layers)]
    tokens = torch.zeros(BATCH, dtype=torch.long, device="cuda")

    def step() -> Any:
        x = embedding[tokens]
        for (qkv, out, up, down), kv in zip(weights, cache, strict=True):
            q, k, v = f.linear(f.rms_norm(x, [WIDTH]), qkv).view(BATCH, 3, HEADS, -1).unbind(1)
            kv[0, :, :, -1], kv[1, :, :, -1] = k, v
            attention = (q.unsqueeze(2) @ kv[0].mT / 11.3).softmax(-1) @ kv[1]
            x = x + f.linear(attention.reshape(BATCH, WIDTH), out)
            gate, value = f.linear(f.rms_norm(x, [WIDTH]), up).chunk(2, -1)
            x = x + f.linear(f.silu(gate) * value, down)
        return f.linear(f.rms_norm(x, [WIDTH]), head).float()

    return step, tokens


def work(parent: Connection, layers: int, nccl: bool) -> None:
    os.environ |= {
        "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    import torch
    import torch.distributed as group

    torch.manual_seed(0)
    if nccl:
        group.init_process_group("nccl", store=group.HashStore(), rank=0, world_size=1)
    step, tokens = build(layers)
    request = torch.randint(VOCABULARY, (BATCH,)).pin_memory()
    reply = torch.empty(BATCH, VOCABULARY).pin_memory()
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def serve() -> None:
        tokens.copy_(request, non_blocking=True)
        graph.replay()
        if nccl:
            group.all_reduce(logits)
        reply.copy_(logits, non_blocking=True)
        torch.cuda.synchronize()

    while True:
        reply.zero_()
        if parent.recv() == "logits":
            serve()
            assert reply.isfinite().all() and reply.std() > 0.1
            parent.send(hashlib.sha256(reply.numpy().tobytes()).hexdigest())
        else:
            began = time.perf_counter()
            for _ in range(100):
                serve()
            parent.send(100 * BATCH / (time.perf_counter() - began))


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    arguments = theirs, int(sys.argv[1]), sys.argv[2] == "nccl"
    multiprocessing.get_context("spawn").Process(target=work, args=arguments, daemon=True).start()
    theirs.close()
    for line in sys.stdin:
        ours.send(line.strip())
        print("answer", json.dumps(ours.recv()), flush=True)
