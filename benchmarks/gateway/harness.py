"""What the gateway's benchmarks share: running `ckptscope serve`, and timing its answers."""

import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import aiohttp


class Gateway:
    def __init__(self, pid: int, log: Path) -> None:
        self.pid, self._log = pid, log

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        lines = self._log.read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["event"] in kinds]

    @property
    def url(self) -> str:
        return self.events("listening")[0]["url"]

    def models(self) -> dict[str, dict[str, Any]]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"{self.url}/status") as response:
            return json.load(response)["models"]


@contextmanager
def serving(models: dict[str, Any], **settings: Any) -> Iterator[Gateway]:
    """Run a gateway during the block. Afterwards, print anything that went wrong in it."""
    with tempfile.TemporaryDirectory() as folder:
        file, log = Path(folder, "models.yaml"), Path(folder, "log")
        file.write_text(json.dumps({"models": models, "listen": ":0", "drain": 0, **settings}))
        command = ["env", f"XDG_STATE_HOME={folder}", sys.executable, "-m", "ckptscope", "serve"]
        with log.open("w") as output, subprocess.Popen([*command, file], stdout=output) as process:
            gateway = Gateway(process.pid, log)
            try:
                while not gateway.events("listening"):
                    assert process.poll() is None, "the gateway did not start"
                    time.sleep(0.02)
                yield gateway
            finally:
                for event in gateway.events("notice", "crash", "swap", "chore")[:200]:
                    if words := event.get("error") or event.get("message"):
                        print(f"  {event['event']}: {words}")
                process.terminate()


def session() -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=120))


async def ask(
    client: aiohttp.ClientSession, url: str, model: str, **fields: Any
) -> tuple[float, str]:
    """Return the seconds to the first token of a streamed answer, and the whole of it."""
    began, first, text = time.perf_counter(), 0.0, ""
    request = {"model": model, "stream": True, "max_tokens": 4, **fields}
    async with client.post(f"{url}/v1/chat/completions", json=request) as response:
        assert response.status == 200, await response.text()
        async for line in response.content:
            if line.startswith(b"data: {"):
                first = first or time.perf_counter() - began
                text += json.loads(line[6:])["choices"][0]["delta"]["content"]
    assert first, "the answer had no token"
    return first, text


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
