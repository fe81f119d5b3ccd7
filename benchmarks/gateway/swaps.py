"""Swap 7B servers behind `ckptscope serve`, and time each request to its first token.

  pair          two that each claim over half the card, beside a stop and a start
  six           six that together claim twice the card, under a skewed load
  transformers  two of `transformers serve`, through the `openai` client

Needs a GPU, torch, transformers[serving], and 14 GB of disk for the weights.

Usage: python benchmarks/gateway/swaps.py [PART...]
"""

import argparse
import asyncio
import os
import shlex
import subprocess
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from harness import Gateway, ask, percentile, serving, session

from ckptscope.serving.machine import gpus
from ckptscope.serving.scheduling.simulation import Request, skewed_load
from ckptscope.text import GIB, MIB, size

LLAMA = Path(__file__).with_name("llama.py")


def share_of_card(share: float) -> int:
    """In MiB. Without a GPU nothing is swapped, which only shows that the parts run."""
    return int(share * next(map(gpus.total, gpus.visible()), GIB)) // MIB


def server(args: argparse.Namespace, seed: int, share: float, **settings: Any) -> dict[str, Any]:
    mib = share_of_card(share)
    command = [args.python, str(LLAMA), "serve", str(args.weights), str(seed), str(mib), "${PORT}"]
    if args.server:
        command = [*shlex.split(args.server), "${PORT}", str(mib)]
    return {"cmd": command, "memory": f"{mib * 1.03:.0f}MiB", "start_timeout": 90, **settings}


def print_moves(gateway: Gateway) -> None:
    moves = defaultdict(list)
    for event in gateway.events("swap", "chore"):
        moves[f"{event['from']} -> {event['to']}"].append(event)
    for name, events in moves.items():
        steps = defaultdict(list)
        for event in events:
            for step, seconds in event["steps"].items():
                steps[step].append(seconds)
        times = [event["seconds"] for event in events]
        parts = ", ".join(f"{step} {median(seconds):.3f}" for step, seconds in steps.items())
        print(f"  {name}: {len(times)} x {median(times):.3f} s, at most {max(times):.3f} ({parts})")
    for name, row in gateway.models().items():
        held = f"{size(row['gpu_bytes'])} on the GPU, {size(row['host_bytes'])} of host RAM"
        print(f"  {name} is {row['state']}: {held}")


async def at_rest(gateway: Gateway) -> None:
    """Wait until the last swap has ended, and so has the turn of the model that came in."""
    await asyncio.sleep(0.6)
    while any(row["moving_to"] or row["copying"] for row in gateway.models().values()):
        await asyncio.sleep(0.05)


async def pair(args: argparse.Namespace) -> None:
    models = {
        "a": server(args, 1, 0.55),
        "b": server(args, 2, 0.55, park=False),
        "c": server(args, 3, 0.55, swap="restart"),
        "d": server(args, 4, 0.55, swap="restart"),
    }
    with serving(models) as gateway:
        async with session() as client:
            url, answers, times = gateway.url, {}, defaultdict(list)
            for name in "ab" * (1 + args.repeat):
                tier = gateway.models()[name]["state"]
                seconds, text = await ask(client, url, name)
                assert answers.setdefault(name, text) == text, f"{name}'s answer changed"
                print(f"  {name} from {tier}: first token after {seconds:.3f} s")
                times[tier].append(seconds)
                times["running"].append((await ask(client, url, name))[0])
                await at_rest(gateway)
            await ask(client, url, "c")
            for name in "dcd":
                await at_rest(gateway)
                times["restart"].append((await ask(client, url, name))[0])
        print_moves(gateway)
    restart_s, restarts = median(times["restart"]), ", ".join(f"{s:.2f}" for s in times["restart"])
    print(f"Every answer was identical. Stopping one and starting another: {restarts} s")
    for tier in ("running", "parked", "host"):
        if found := times[tier]:
            print(
                f"From {tier}: median {median(found):.3f} s ({min(found):.3f} to {max(found):.3f}),"
                f" {restart_s / median(found):.1f} times as fast"
            )


async def six(args: argparse.Namespace) -> None:
    models = {f"m{seed}": server(args, seed, 0.34) for seed in range(6)}
    with serving(models) as gateway:
        async with session() as client:
            url = gateway.url
            firsts = await asyncio.gather(*(ask(client, url, name) for name in models))
            answers = {name: text for name, (_, text) in zip(models, firsts, strict=True)}
            await at_rest(gateway)
            earlier = len(gateway.events("swap"))

            async def timed(request: Request) -> float:
                await asyncio.sleep(request.arrival)
                seconds, text = await ask(client, url, request.model)
                assert text == answers[request.model], f"{request.model}'s answer changed"
                return seconds

            load = skewed_load(list(models), 4, args.seconds, 1)
            results = await asyncio.gather(*map(timed, load), return_exceptions=True)
        swaps = sum(event["to"] == "running" for event in gateway.events("swap")[earlier:])
        print_moves(gateway)
    times = [result for result in results if isinstance(result, float)]
    failures = [result for result in results if not isinstance(result, float)]
    print(
        f"{len(results)} requests in {args.seconds} s, {len(failures)} failed, {swaps} swaps. First"
        f" token: median {median(times):.3f} s, 99th percentile {percentile(times, 0.99):.3f} s"
    )
    assert not failures, failures[:3]


async def transformers(args: argparse.Namespace) -> None:
    import openai

    command = [args.python, "-m", "transformers.cli.transformers", "serve", str(args.weights)]
    settings = {
        "cmd": [*command, "--host", "127.0.0.1", "--port", "${PORT}"],
        "env": {"HF_HUB_OFFLINE": "1"},
        "served_as": str(args.weights),
        "memory": f"{share_of_card(0.55)}MiB",  # so that the two take turns
        "start_timeout": 90,
    }
    with serving({"a": settings, "b": settings | {"park": False}}) as gateway:
        client = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
        answers = {}
        for name in "ababab":
            tier, began = gateway.models()[name]["state"], time.perf_counter()
            messages = [{"role": "user", "content": f"w10 w20 w{ord(name)}"}]
            stream = client.chat.completions.create(
                model=name, messages=messages, max_tokens=16, temperature=0, stream=True
            )
            parts = [
                (time.perf_counter() - began, chunk.choices[0].delta.content)
                for chunk in stream
                if chunk.choices and chunk.choices[0].delta.content
            ]
            text = "".join(content for _, content in parts)
            print(f"  {name} from {tier}: first token after {parts[0][0]:.3f} s: {text[:40]}...")
            assert answers.setdefault(name, text) == text, f"{name}'s answer changed"
            await at_rest(gateway)
        print_moves(gateway)
    assert answers["a"] != answers["b"], "the answers do not depend on the question"
    print("Every streamed answer was identical.")


PARTS = {"pair": pair, "six": six, "transformers": transformers}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), metavar="PART")
    parser.add_argument("--weights", type=Path, help="a folder to keep them in between runs")
    parser.add_argument("--layers", default="32")
    parser.add_argument("--repeat", type=int, default=4, help="swaps each way, in `pair`")
    parser.add_argument("--seconds", type=int, default=35, help="of load, in `six`")
    parser.add_argument("--python", default=sys.executable, help="the one that has torch")
    parser.add_argument("--server", help="another server, which is given a port and its MiB")
    args, failed = parser.parse_args(), 0
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        # Some images have no bytecode and forbid it. Compiling torch would be most of a restart.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ.setdefault("PYTHONPYCACHEPREFIX", f"{scratch}/bytecode")
        args.weights = (args.weights or Path(scratch)).absolute()
        if not args.server and not (args.weights / "tokenizer.json").exists():
            subprocess.run([args.python, LLAMA, "make", args.weights, args.layers], check=True)
        for name in args.parts:
            print(f"== {name}, on {', '.join(gpu.name for gpu in gpus.visible()) or 'no GPU'}")
            began = time.monotonic()
            try:
                asyncio.run(PARTS[name](args))
            except Exception:
                traceback.print_exc()
                failed = 1
            print(f"({time.monotonic() - began:.0f} s)")
    return failed


if __name__ == "__main__":
    sys.exit(main())
