"""What the gateway adds to a warm request, and its memory with 256 streams open. Needs no GPU.

Usage: python benchmarks/gateway/overhead.py [REQUESTS]
"""

import asyncio
import os
import sys
import time
from statistics import median

from aiohttp import web
from harness import ask, percentile, serving, session

from ckptscope.checkpoint.host import procfs
from ckptscope.text import size

STREAMS = 256


async def answer(request: web.Request) -> web.StreamResponse:
    """A server that takes no time to think."""
    fields = await request.json() if request.can_read_body else {}
    response = web.StreamResponse()
    await response.prepare(request)
    for _ in range(fields.get("max_tokens", 0)):
        await response.write(b'data: {"choices": [{"delta": {"content": "word "}}]}\n\n')
        await asyncio.sleep(fields.get("pause", 0))
    return response


def cpu_seconds(pid: int) -> float:
    """Unlike the time of a request, this hardly depends on what else the machine does."""
    ticks = procfs.read(f"/proc/{pid}/stat").rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


async def main(requests: int) -> None:
    model = {"cmd": [sys.executable, __file__, "--serve", "${PORT}"], "gpus": "none"}
    with serving({"m": model}) as gateway:
        async with session() as client:
            await ask(client, gateway.url, "m")
            direct, through = f"http://127.0.0.1:{gateway.models()['m']['port']}", gateway.url
            times: dict[str, list[float]] = {direct: [], through: []}
            cpu_before = cpu_seconds(gateway.pid)
            for url in [direct, through] * requests:
                times[url].append((await ask(client, url, "m", max_tokens=1))[0] * 1000)
                await asyncio.sleep(0.001)
            for name, url in (("Direct", direct), ("Through the gateway", through)):
                slow = percentile(times[url], 0.99)
                print(f"{name}: median {median(times[url]):.2f} ms, 99th percentile {slow:.2f} ms")
            print(f"Added at the median: {median(times[through]) - median(times[direct]):.2f} ms")
            cpu_ms = (cpu_seconds(gateway.pid) - cpu_before) * 1000 / requests
            print(f"The gateway's CPU time for each: {cpu_ms:.2f} ms")
            print(f"The gateway's memory: {size(procfs.memory_bytes(gateway.pid, 'VmRSS'))}")
            for tokens in (50, 500):
                began = time.perf_counter()
                fields = {"max_tokens": tokens, "pause": 0.02}
                streams = (ask(client, through, "m", **fields) for _ in range(STREAMS))
                assert {text for _, text in await asyncio.gather(*streams)} == {"word " * tokens}
                print(
                    f"{STREAMS} streams of {tokens} tokens in {time.perf_counter() - began:.1f} s:"
                    f" at most {size(procfs.memory_bytes(gateway.pid, 'VmHWM'))}"
                )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", answer)
        web.run_app(app, host="127.0.0.1", port=int(sys.argv[2]), backlog=1024, access_log=None)
    else:
        asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 2000))
