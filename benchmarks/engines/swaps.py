"""From a request to its first token, when `ckptscope serve` must swap engines for it.

  sleep              two vLLM servers in sleep mode: one's sleep, the other's wake and first token
  KINDS:SHARE:CACHE  such as vllm+vllm:55:keep. Each engine takes SHARE percent of the card. They
                     are swapped in pairs. With `drop`, also from wholly off the card; with four
                     engines, a minute of requests to all of them follows

Before each swap 2 GiB of the cache change. A cache that is kept is filled first. The answers are
compared after each swap. real_engines.py says how to name the engines.

Usage: python benchmarks/engines/swaps.py PART...
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from real_engines import OFFLINE, Client, Engine, command, prompt

from ckptscope import Job
from ckptscope.serving.machine import gpus

SWAPS = 5  # to each engine
CHANGED_GIB = 2
BESIDE_CACHE_GIB = 15.5  # the weights, the context and the graphs
LOAD_S, LOAD_PER_S = 60, 4


def cache_gib(share: float) -> float:
    return share * gpus.total(gpus.visible()[0]) / 2**30 - BESIDE_CACHE_GIB


def first_token(client: Client, seed: int) -> float:
    return client.stream(prompt(seed, 16), 1)[0]


def show(label: str, seconds: Sequence[float]) -> None:
    print(
        f"{label}: {median(seconds):.3f} s ({min(seconds):.3f} to {max(seconds):.3f})", flush=True
    )


def sleep_in_turn(engines: Sequence[Engine]) -> None:
    seconds = []
    for number in range(SWAPS + 3):
        coming, leaving = engines[number % 2], engines[1 - number % 2]
        leaving.use_cache(CHANGED_GIB, seed=number + 1)
        began = time.perf_counter()
        leaving.post("/sleep?level=1").close()
        coming.post("/wake_up").close()
        seconds.append(time.perf_counter() - began + first_token(coming, number))
    show("vLLM's sleep mode, at 55%", seconds[2:])  # a server's first sleep takes seconds


def sleep_mode(folder: Path) -> None:
    how: Any = {"under": (), "flags": ["--enable-sleep-mode"], "env": {"VLLM_SERVER_DEV_MODE": "1"}}
    with ExitStack() as stack:
        engines: list[Engine] = []
        for name in "ab":
            if engines:
                engines[0].post("/sleep?level=1").close()
            engine = Engine("vllm", folder / name, cache_gib(0.55), **how)
            engines.append(stack.enter_context(closing(engine)))
            engine.await_first_token()
        sleep_in_turn(engines)


class Gateway:
    def __init__(self, folder: Path, models: dict[str, Any]) -> None:
        self.log, file = folder / "log", folder / "models.yaml"
        file.write_text(json.dumps({"models": models}))
        words = [sys.executable, "-m", "ckptscope", "serve", str(file), "--listen", "127.0.0.1:0"]
        env = {**os.environ, **OFFLINE, "XDG_STATE_HOME": str(folder)}
        with self.log.open("w") as log:
            self.popen = subprocess.Popen(words, env=env, stdout=log)
        while not (listening := self.events("listening")):
            assert self.popen.poll() is None, "the gateway has ended"
            time.sleep(0.05)
        self.url = listening[0]["url"]

    def events(self, kind: str) -> list[Any]:
        lines = self.log.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def row(self, name: str) -> Any:
        return Client(self.url).get("/status")["models"][name]

    def await_state(self, name: str, state: str) -> None:
        deadline = time.monotonic() + 60
        while (row := self.row(name))["state"] != state or row["moving_to"]:
            assert time.monotonic() < deadline, row
            time.sleep(0.05)

    def take_off(self, name: str) -> None:
        Job([self.row(name)["pid"]], tree=True).suspend()
        self.await_state(name, "host")

    def close(self) -> None:
        for event in self.events("notice"):
            print("notice:", event["message"])
        self.popen.terminate()
        self.popen.wait()


class Pair:
    """Two models that take turns. A cache that is `filled` beyond what changes must be kept."""

    def __init__(self, gateway: Gateway, names: Sequence[str], filled_gib: float) -> None:
        self.gateway, self.number, self.keeps = gateway, 0, filled_gib > CHANGED_GIB
        self.clients = [Client(gateway.url, name) for name in names]
        self.answers = []
        for client in self.clients:
            first_token(client, 0)
            time.sleep(0.6)  # it is copied ahead once it is idle
            gateway.await_state(client.name, "running")
            client.use_cache(filled_gib)
            self.answers.append(client.answer())
            client.cached_tokens(prompt(7, 4000))

    def swap(self, before: Callable[[str], None]) -> float:
        side, self.number = self.number % 2, self.number + 1
        coming, leaving = self.clients[side], self.clients[1 - side]
        leaving.use_cache(CHANGED_GIB, seed=self.number + 1)
        before(coming.name)
        time.sleep(0.2)
        seconds = first_token(coming, self.number)
        assert coming.answer() == self.answers[side], "the answer has changed"
        assert (coming.cached_tokens(prompt(7, 4000)) > 3900) == self.keeps
        return seconds

    def measure(self, label: str, before: Callable[[str], None] = lambda name: None) -> None:
        seconds = [self.swap(before) for _ in range(2 + 2 * SWAPS)]
        print(f"{label}: the first two took {seconds[0]:.3f} and {seconds[1]:.3f} s")
        for side, client in enumerate(self.clients):
            show(f"    later, to {client.name}", seconds[2 + side :: 2])
        running, seeds = self.clients[1], range(100 * self.number, 100 * self.number + SWAPS)
        show(f"    {running.name} with no swap", [first_token(running, seed) for seed in seeds])
        for event in self.gateway.events("swap")[-4:]:
            print("   ", *(event[key] for key in ("model", "to", "seconds", "steps", "bytes")))
        hosts = (self.gateway.row(client.name)["host_bytes"] / 2**30 for client in self.clients)
        print("    host memory:", *(f"{gib:.1f} GiB" for gib in hosts), flush=True)


def under_load(gateway: Gateway, names: Sequence[str]) -> None:
    """A request's own wait is for the swap that brought its model in, and for its first token."""
    pick, known = random.Random(0), len(gateway.events("swap"))

    def ask(name: str, seed: int) -> tuple[str, float, float]:
        return name, time.time(), Client(gateway.url, name).stream(prompt(seed, 16), 8)[0]

    with ThreadPoolExecutor(64) as pool:
        futures, end = [], time.monotonic() + LOAD_S
        while time.monotonic() < end:
            futures.append(pool.submit(ask, pick.choice(names), len(futures)))
            time.sleep(pick.expovariate(LOAD_PER_S))
    swaps, waits, own = gateway.events("swap")[known:], [], []
    for name, asked, wait in (future.result() for future in futures):
        ours = [s for s in swaps if (s["model"], s["to"]) == (name, "running")]
        ours += [s for s in swaps if s["why"] == f"room for {name}"]
        during = [s["time"] - s["seconds"] for s in ours if asked < s["time"] < asked + wait]
        waits.append(wait)
        own.append(asked + wait - max(asked, min(during, default=asked)))
    for label, found in (("whole wait", waits), ("less the time behind others", own)):
        found.sort()
        worst = found[int(0.99 * len(found))]
        print(f"{len(found)} requests, {label}: median {median(found):.3f} s, 99% {worst:.3f} s")
    failures = [swap["error"] for swap in swaps if swap["error"]]
    print(f"{sum(swap['to'] == 'running' for swap in swaps)} swaps; failed moves: {failures}")


def models_of(kinds: str, gib: float, cache: str) -> dict[str, Any]:
    size = int((gib + BESIDE_CACHE_GIB) * 2**30)
    return {
        f"{kind}{number}": {
            "cmd": command(kind, "${PORT}", gib, f"{kind}{number}", graphs=True),
            "memory": str(size),
            "cache": cache,
        }
        for number, kind in enumerate(kinds.split("+"))
    }


def served(folder: Path, part: str) -> None:
    kinds, share, cache = part.split(":")
    gib = cache_gib(int(share) / 100)
    names = list(models := models_of(kinds, gib, cache))
    with closing(Gateway(folder, models)) as gateway:
        for first in range(0, len(names), 2):
            for name in names[:first]:
                gateway.take_off(name)
            pair = Pair(gateway, names[first : first + 2], gib if cache == "keep" else CHANGED_GIB)
            label = f"{' and '.join(names[first : first + 2])}, at {share}% with {cache}"
            pair.measure(label)
            if cache == "drop" and share == "55":
                pair.measure(f"{label}, from wholly off the card", gateway.take_off)
        if len(names) == 4:
            for name in names * 2:
                first_token(Client(gateway.url, name), 0)
            under_load(gateway, names)


@contextmanager
def scratch() -> Iterator[Path]:
    """The logs of a part that fails are shown."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        try:
            yield Path(folder)
        except Exception:
            for log in Path(folder).rglob("*log"):
                print(f"{log.name} ends:\n{log.read_text()[-3000:]}")
            raise


def main(parts: Sequence[str]) -> int:
    failed = False
    for part in parts:
        try:
            with scratch() as folder:
                sleep_mode(folder) if part == "sleep" else served(folder, part)
        except Exception:  # GPU time is dear, so the other parts still run
            traceback.print_exc()
            failed = True
    return failed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
