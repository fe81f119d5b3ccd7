"""Unmodified programs for direct.py to checkpoint. They know nothing of ckptscope.

Each prints "ready" and the seconds that it took to load, and then answers each line that it reads:
  check    a hash of its results, which is the same in every run that got the same lines
  change   does the work that changes its memory between checkpoints
  rate     steps a second

Usage: python benchmarks/programs.py NAME [ARGUMENT]
"""

import hashlib
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from engine import build

MIB, GIB = 1 << 20, 1 << 30


class Program(NamedTuple):
    results: Callable[[], list[Any]]  # arrays in host memory
    change: Callable[[], object]
    step: Callable[[], object]  # returns once the GPU is done


def _graphed(function: Callable[[], Any]) -> tuple[Any, Any]:
    import torch

    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    graph.function = function  # the graph reads tensors that only the function keeps alive
    return graph, result


def engine(cache_gib: str = "56") -> Program:
    """A 7B shape whose cache fills the card. Of each GiB of that, 16 MiB is used and changes.

    It has a graph with copy and memset nodes, and a thread that never stops launching kernels.
    """
    import torch

    torch.manual_seed(0)
    decode, _ = build(32, context=8)
    cache = torch.zeros(int(cache_gib), GIB // 2, dtype=torch.bfloat16, device="cuda")
    used = cache[:, : 8 * MIB]
    copied = torch.empty(8, 32000, device="cuda")
    graph, _ = _graphed(lambda: copied.zero_().copy_(decode()))
    count, launched, counting = (
        torch.zeros(1, dtype=torch.int64, device="cuda"),
        [0],
        threading.Lock(),
    )

    def launch_for_ever() -> None:
        while True:
            with counting:
                count.add_(1)
                launched[0] += 1
            time.sleep(0.001)

    def results() -> list[Any]:
        with counting:
            assert int(count) == launched[0], "a kernel was lost"
        graph.replay()
        sums = torch.stack([row.view(torch.int64).sum() for row in cache])
        return [copied.cpu().numpy(), sums.cpu().numpy()]

    def step() -> None:
        graph.replay()
        torch.cuda.synchronize()

    used.normal_()
    torch.cuda.empty_cache()
    threading.Thread(target=launch_for_ever, daemon=True).start()
    return Program(results, used.normal_, step)


def weights(path: str) -> Program:
    """The bf16 values in that file, tiled to 32 GiB. A change flips every sign."""
    import torch

    sample = torch.frombuffer(bytearray(Path(path).read_bytes()), dtype=torch.bfloat16).cuda()
    blocks = [sample.repeat(GIB // sample.nbytes, 1) for _ in range(32)]

    def results() -> list[Any]:
        wanted = sample.view(torch.int64)
        assert all(bool((block.view(torch.int64) == wanted).all()) for block in blocks)
        torch.cuda.empty_cache()
        return []

    def change() -> None:
        for tensor in (sample, *blocks):
            tensor.neg_()

    return Program(results, change, torch.cuda.synchronize)


def inference(variant: str = "") -> Program:
    """A 7B shape under a graph, with one-rank NCCL.

    With "expandable", it uses expandable segments. With "capturing", every change leaves a graph
    capture open, which the next check finishes and replays.
    """
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if variant == "expandable":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    import torch
    import torch.distributed as group

    torch.manual_seed(0)
    group.init_process_group("nccl", store=group.HashStore(), rank=0, world_size=1)
    decode, tokens = build(32)
    graph, logits = _graphed(decode)
    captures: list[Any] = []

    def step() -> None:
        graph.replay()
        group.all_reduce(logits)
        torch.cuda.synchronize()

    def change() -> None:
        tokens.add_(1)
        if variant == "capturing":
            captures.append(torch.cuda.graph(torch.cuda.CUDAGraph()))
            captures[0].__enter__()
            tokens.add_(2)

    def results() -> list[Any]:
        while captures:
            tokens.add_(3)
            captures[0].__exit__(None, None, None)
            captures.pop().cuda_graph.replay()
        step()
        return [logits.cpu().numpy(), tokens.cpu().numpy()]

    step()
    return Program(results, change, step)


def training() -> Program:
    """Adam on a stack of linear layers. A change is three steps."""
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.manual_seed(0)
    with torch.device("cuda"):
        layers = [(torch.nn.Linear(4096, 4096), torch.nn.Tanh()) for _ in range(24)]
        model = torch.nn.Sequential(*(part for layer in layers for part in layer))
        batch = torch.randn(256, 4096)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-4)

    def gradients() -> None:
        optimiser.zero_grad()
        (model(batch) - batch).square().mean().backward()
        torch.cuda.synchronize()

    def change() -> None:
        for _ in range(3):
            gradients()
            optimiser.step()
        torch.cuda.synchronize()

    change()
    return Program(lambda: [model(batch).detach().cpu().numpy()], change, gradients)


def jax() -> Program:
    """JAX, which takes three quarters of the card and maps it by itself."""
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax
    import numpy as np

    held = [jax.random.normal(jax.random.key(n), (8192, 8192), "bfloat16") for n in range(32)]
    mixed = jax.jit(lambda a, b: jax.numpy.tanh(a @ b / 90))

    def change() -> None:
        held[0] = mixed(held[0], held[1]).block_until_ready()

    return Program(
        lambda: [np.asarray(each.view("uint16").sum(axis=0, dtype="uint32")) for each in held],
        change,
        lambda: mixed(held[2], held[3]).block_until_ready(),
    )


def cupy() -> Program:
    import cupy

    generator = cupy.random.default_rng(0)
    held = [generator.standard_normal((8192, 8192), dtype="float32") for _ in range(32)]

    def change() -> None:
        held[0] = cupy.tanh(held[0] @ held[1] / 90)

    return Program(
        lambda: [each.view("uint32").sum(axis=0).get() for each in held],
        change,
        lambda: (held[2] @ held[3])[0, 0].get(),
    )


def rate(program: Program) -> float:
    program.step()
    began, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < 0.4:
        program.step()
        steps += 1
    return steps / seconds


def main(name: str, *arguments: str) -> None:
    began = time.perf_counter()
    programs: list[Callable[..., Program]] = [engine, weights, inference, training, jax, cupy]
    program = {each.__name__: each for each in programs}[name](*arguments)
    program.results()
    print("ready", time.perf_counter() - began, flush=True)
    for line in map(str.strip, sys.stdin):
        if line == "check":
            answer = hashlib.sha256(b"".join(a.tobytes() for a in program.results())).hexdigest()
        elif line == "change":
            program.change()
            answer = "changed"
        else:
            answer = str(rate(program))
        print(answer, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
