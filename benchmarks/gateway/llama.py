"""A Llama of the 7B shape with random weights, and a server for it that knows nothing of ckptscope.

As engines do, the server loads its weights from disk and then fills its share of the GPU with a
cache. Each request writes 64 MiB of that. SEED makes each server's answers its own.

Usage: python llama.py make FOLDER LAYERS
       python llama.py serve FOLDER SEED MIB PORT
"""

import json
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MIB = 1 << 20


def make(folder: str, layers: str) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(DEVICE):
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=int(layers)))
    model.save_pretrained(folder, max_shard_size="2GB")
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(model.config.vocab_size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2", pad_token="w2")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)


def serve(folder: str, seed: str, mib: str, port: str) -> None:
    torch.manual_seed(int(seed))
    model = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, device_map=DEVICE).eval()
    prompt = torch.randint(model.config.vocab_size, (1, 128), device=DEVICE)
    one_at_a_time = threading.Lock()

    @torch.no_grad()
    def generate(count: int) -> Iterator[int]:
        tokens, past = prompt, None
        for _ in range(count):
            result = model(tokens, past_key_values=past, use_cache=True)
            tokens, past = result.logits[:, -1:].argmax(-1), result.past_key_values
            yield int(tokens)

    list(generate(2))
    held = torch.cuda.memory_reserved() if DEVICE == "cuda" else 0
    cache = torch.zeros(max(int(mib) * MIB - held, 64 * MIB), dtype=torch.uint8, device=DEVICE)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.send_response(200)
            self.end_headers()

        def do_POST(self) -> None:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.do_GET()
            with one_at_a_time:
                cache[: 64 * MIB].random_()
                for token in generate(request["max_tokens"]):
                    chunk = {"choices": [{"delta": {"content": f"w{token} "}}]}
                    self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

        def log_request(self, *_: object) -> None:
            pass

    ThreadingHTTPServer.request_queue_size = 256
    ThreadingHTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()


if __name__ == "__main__":
    {"make": make, "serve": serve}[sys.argv[1]](*sys.argv[2:])
