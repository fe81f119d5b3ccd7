"""Start vLLM and SGLang, and talk to them. The benchmarks here and the GPU tests share this.

Each engine is named by a variable that holds its command, with the model of make_model.py:

    CKPTSCOPE_TEST_VLLM="vllm serve FOLDER"
    CKPTSCOPE_TEST_SGLANG="python -m sglang.launch_server --model-path FOLDER"
"""

import json
import os
import random
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path
from typing import Any

from ckptscope.checkpoint.host import procfs

KINDS = ("vllm", "sglang")
TOKENS_PER_GIB = 8192  # of this model's cache
RUN_DIRECT = (sys.executable, "-m", "ckptscope", "run", "--direct", "--keep", "--")
# So that the engines contact nothing but this machine. ckptscope needs none of these.
OFFLINE = {
    **dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
}
_ANSWER_SEED = 1 << 62
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def given_command(kind: str) -> list[str]:
    return shlex.split(os.environ.get(f"CKPTSCOPE_TEST_{kind.upper()}", ""))


def command(kind: str, port: int | str, cache_gib: float, name: str, graphs: bool) -> list[str]:
    if kind == "vllm":
        flags = "--max-model-len 8192 --max-num-seqs 64 --gpu-memory-utilization 0.1"
        flags += f" --kv-cache-memory-bytes {int(cache_gib * 2**30)}"
        flags += " --enable-prompt-tokens-details" + ("" if graphs else " --enforce-eager")
    else:
        flags = "--context-length 8192 --cuda-graph-max-bs-decode 16 --mem-fraction-static 0.92"
        flags += f" --max-total-tokens {int(cache_gib * TOKENS_PER_GIB)}"
        flags += " --enable-cache-report" + ("" if graphs else " --disable-cuda-graph")
    flags += f" --served-model-name {name} --host 127.0.0.1 --port {port}"
    return [*given_command(kind), *flags.split()]


def prompt(seed: int, length: int) -> list[int]:
    return random.Random(seed).choices(range(100, 49000), k=length)


class Client:
    """Asks one model, at an engine or at a gateway."""

    def __init__(self, url: str, name: str = "m") -> None:
        self.url, self.name = url, name

    def post(self, path: str, body: Mapping[str, Any] | None = None) -> HTTPResponse:
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), headers)
        response: HTTPResponse = _OPENER.open(request, timeout=300)
        return response

    def get(self, path: str) -> Any:
        with _OPENER.open(self.url + path, timeout=300) as response:
            return json.load(response)

    def _completion(self, tokens: Sequence[int], count: int, **more: Any) -> HTTPResponse:
        body = {"model": self.name, "prompt": tokens, "max_tokens": count, "temperature": 0}
        return self.post("/v1/completions", body | {"ignore_eos": True} | more)

    def complete(self, tokens: Sequence[int], count: int, **more: Any) -> Any:
        with self._completion(tokens, count, **more) as response:
            answer = json.load(response)
        assert answer["usage"]["completion_tokens"] == count * more.get("n", 1), answer
        return answer

    def stream(self, tokens: Sequence[int], count: int) -> list[float]:
        """Return when each piece came, from the time of asking. A stream that is cut raises."""
        began, times, last = time.perf_counter(), [], b""
        with self._completion(tokens, count, stream=True) as response:
            for line in filter(bytes.strip, response):
                times.append(time.perf_counter() - began)
                assert not line.startswith(b'data: {"error"'), line
                last = line.strip()
        assert last == b"data: [DONE]" and len(times) > 1, last
        return times[:-1]

    def answer(self) -> Any:
        """Return the tokens and probabilities for a fixed prompt, once the prefix cache has it.

        No other prompt may begin like it. A prefix that was worked out apart is rounded otherwise.
        """
        for _ in range(3):
            choice = self.complete(prompt(_ANSWER_SEED, 300), 16, logprobs=1)["choices"][0]
        return choice["text"], choice["logprobs"]["token_logprobs"]

    def cached_tokens(self, tokens: Sequence[int]) -> int:
        """Ask with that prompt, and return how much of it the prefix cache had."""
        details = self.complete(tokens, 1)["usage"].get("prompt_tokens_details") or {}
        return int(details.get("cached_tokens") or 0)

    def use_cache(self, gib: float, seed: int = 1) -> None:
        """Put that much into the cache, by long prompts."""
        seeds = range(seed << 20, (seed << 20) + int(gib * TOKENS_PER_GIB / 4000) + 1)
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda each: self.complete(prompt(each, 4000), 1), seeds))

    def varied_requests(self, count: int) -> None:
        def ask(seed: int) -> None:
            pick = random.Random(seed)
            tokens, length = prompt(seed, pick.choice([1, 9, 130, 900, 3000])), pick.randint(1, 40)
            if seed % 4 == 0:
                self.stream(tokens, length)
            elif seed % 4 == 1:
                message = {"role": "user", "content": f"Say {seed}. " * length}
                body = {"model": self.name, "messages": [message], "max_tokens": length}
                with self.post("/v1/chat/completions", body) as response:
                    assert json.load(response)["choices"]
            else:
                sampling = {"temperature": pick.random(), "top_p": 0.9, "n": pick.randint(1, 2)}
                self.complete(tokens, length, **sampling)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(ask, range(count)))

    @contextmanager
    def streaming(self, clients: int) -> Iterator[list[int]]:
        """Keep that many streams going. Yield how many each has finished; raise if one fails."""
        stopping, finished = threading.Event(), [0] * clients

        def keep_asking(number: int) -> None:
            while not stopping.is_set():
                self.stream(prompt(1000 * finished[number] + number, 50 + 60 * number), 24)
                finished[number] += 1

        with ThreadPoolExecutor(clients) as pool:
            futures = [pool.submit(keep_asking, number) for number in range(clients)]
            try:
                yield finished
            except BaseException:
                self.give_up()
                raise
            finally:
                stopping.set()
        for future in futures:
            future.result()

    def give_up(self) -> None:
        """End the requests that would otherwise wait for good."""


class Engine(Client):
    """An engine of our own, which `under` starts."""

    def __init__(
        self,
        kind: str,
        log: Path,
        cache_gib: float,
        under: Sequence[str] = RUN_DIRECT,
        graphs: bool = True,
        flags: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        super().__init__(f"http://127.0.0.1:{self.port}")
        self.kind, self.log, self.began = kind, log, time.perf_counter()
        with log.open("ab") as output:
            self.popen = subprocess.Popen(
                [*under, *command(kind, self.port, cache_gib, self.name, graphs), *flags],
                env={**os.environ, **OFFLINE, **(env or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self.pid = self.popen.pid

    def await_first_token(self) -> float:
        """Return the seconds since it was started."""
        while self.popen.poll() is None:
            with suppress(OSError):
                self.complete([100], 1)
                return time.perf_counter() - self.began
            time.sleep(0.1)
        raise RuntimeError(f"{self.kind} ended:\n{self.log.read_text()[-3000:]}")

    def signal(self, number: int) -> None:
        for pid in (self.pid, *procfs.descendants(self.pid)):
            with suppress(ProcessLookupError):
                os.kill(pid, number)

    def close(self) -> None:
        if self.popen.poll() is None:
            self.signal(signal.SIGKILL)
        self.popen.wait()

    give_up = close
