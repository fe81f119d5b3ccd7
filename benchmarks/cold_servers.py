"""Unmodified servers for criu_cold_start.py. Each answers a GET with a line that sums up its data.

  random SIZE PORT      SIZE bytes of random data, which it checks on the GPU
  llama PORT [FOLDER]   examples/serve.py's model, or the one in FOLDER. /export/FOLDER writes it
                        there as safetensors, /lora trains a rank-8 adapter for one step, and
                        /start says what its start was spent on

Usage: python benchmarks/cold_servers.py NAME ARGUMENT...
"""

import hashlib
import sys
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

RANK, TOKENS = 8, 128


def serve(port: str, answer: Callable[[str], str]) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            line = answer(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(line.encode())

        def log_request(self, *_: object) -> None:
            """A plain CRIU refuses to restore a process whose log has grown."""

    HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


def random(size: str, port: str) -> None:
    from ckptscope.experiments.measure.worker import Worker

    worker = Worker()
    worker.resize(int(size))
    worker.fill(7)
    assert worker.check(8), "the check cannot fail"
    serve(port, lambda _: f"{worker.check(7)} wrong")


def train_adapter(model: Any, prompt: Any) -> None:
    import torch

    def adapt(layer: Any) -> list[Any]:
        down = torch.nn.Parameter(torch.randn(RANK, layer.in_features, device="cuda") / 64)
        up = torch.nn.Parameter(torch.zeros(layer.out_features, RANK, device="cuda"))
        layer.register_forward_hook(lambda _, inputs, out: out + inputs[0] @ down.T @ up.T)
        return [down, up]

    layers = [m for name, m in model.named_modules() if name.endswith(("q_proj", "v_proj"))]
    optimiser = torch.optim.AdamW([weight for layer in layers for weight in adapt(layer)])
    with torch.enable_grad():
        model(prompt, labels=prompt).loss.backward()
    optimiser.step()


def llama(port: str, folder: str = "") -> None:
    began = time.perf_counter()
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    imported = time.perf_counter()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    torch.set_grad_enabled(False)
    prompt = torch.randint(0, LlamaConfig().vocab_size, (1, TOKENS)).cuda()
    if folder:
        model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map="cuda")
    else:
        with torch.device("cuda"):
            model = LlamaForCausalLM(LlamaConfig())
    model.eval().requires_grad_(False)
    loaded = time.perf_counter()

    def answer(path: str) -> str:
        if path == "/start":
            return f"imports {imported - began:.2f} s, CUDA and weights {loaded - imported:.2f} s"
        if path.startswith("/export/"):
            model.save_pretrained(path.removeprefix("/export"))
        elif path == "/lora":
            train_adapter(model, prompt)
        logits = model(prompt).logits[0, -1].float().cpu()
        digest = hashlib.sha256(logits.numpy().tobytes()).hexdigest()
        return f"token {int(logits.argmax())}, logits {digest[:16]}"

    serve(port, answer)


if __name__ == "__main__":
    {"random": random, "llama": llama}[sys.argv[1]](*sys.argv[2:])
