"""Serve many models from few GPUs, behind one OpenAI-compatible endpoint.

Each request goes to the server of its `model`, which is started or swapped in as needed. The log
goes to stdout as JSON lines. SIGHUP reloads the file. SIGTERM or Ctrl-C lets the requests finish
and stops the servers; a second one does not wait. It needs the extra `serve`. A file is at least:

  models:
    small:
      cmd: llama-server --port ${PORT} -m small.gguf

Example: ckptscope serve models.yaml --listen 127.0.0.1:8080
"""

import asyncio
import dataclasses
import json
import os
import queue
import signal
import sys
import threading
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ckptscope import interrupts
from ckptscope.cli._output import note, print_json
from ckptscope.errors import Error, UsageError

_BACKLOG = 10_000  # lines of the log
_BATCH_S = 0.02  # so that the log's thread does not wake, and take the GIL, for every request


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, nargs="?", metavar="FILE", help="the models, in YAML")
    parser.add_argument(
        "--listen", metavar="HOST:PORT", help="default: the file's `listen`, or 127.0.0.1:8080"
    )
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run the models on this Ray cluster (needs the extra ray)"
    )
    parser.add_argument(
        "--no-auth", action="store_true", help="listen beyond loopback without an API key"
    )
    parser.add_argument(
        "--take-over",
        action="store_true",
        help="succeed the gateway that serves this file or address, with its servers and streams",
    )
    parser.add_argument(
        "--check", action="store_true", help="only check the file, and its programs"
    )
    parser.add_argument(
        "--schema", action="store_true", help="only print the file's JSON schema, for editors"
    )


class _Log:
    """Writes on a thread of its own, so that a reader who falls behind never holds up a request."""

    def __init__(self) -> None:
        self._events: queue.Queue[dict[str, Any] | None] = queue.Queue(_BACKLOG)
        self._dropped = 0
        self._fd = os.dup(sys.stdout.fileno())
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Ray prints its warnings there
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def __call__(self, event: dict[str, Any]) -> None:
        if event["event"] == "listening":
            note(f"Serving at {event['url']}/v1, with a live page at {event['url']}/")
        elif event["event"] == "notice" and not os.isatty(self._fd):
            note(event["message"])
        try:
            self._events.put_nowait(event | {"dropped": self._dropped} if self._dropped else event)
            self._dropped = 0
        except queue.Full:
            self._dropped += 1

    def close(self) -> None:
        with suppress(queue.Full):
            self._events.put_nowait(None)
        self._writer.join(2)

    def _write(self) -> None:
        while event := self._events.get():
            line = f"{json.dumps(event)}\n".encode()
            with suppress(OSError):
                while line:
                    line = line[os.write(self._fd, line) :]
            if self._events.empty():
                time.sleep(_BATCH_S)


def _require(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise Error(
            f"This needs {', '.join(missing)}. In the checkout, run `pip install '.[{extra}]'`."
        )


def run(args: Namespace) -> None:
    _require("serve", "aiohttp", "prometheus_client", "pydantic", "yaml")
    if args.ray is not None:
        _require("ray", "ray")
    from ckptscope.serving import config
    from ckptscope.serving.service import Service

    if args.schema:
        print_json(config.json_schema())
        return
    if not args.file:
        raise UsageError("the following arguments are required: FILE")
    early_hangups: list[int] = []  # a reload that is asked for during the start must not end it
    if not args.check:
        signal.signal(signal.SIGHUP, lambda number, _: early_hangups.append(number))
    listen = None if args.listen is None else config.parse_address(args.listen)
    settings = config.load(args.file, strict=args.check and args.ray is None)
    if args.check:
        for notice in settings.notices:
            note(notice)
        note(f"{args.file} is in order. Its models: {', '.join(settings.models)}")
        return
    settings = dataclasses.replace(settings, listen=listen or settings.listen)

    log = _Log()
    service = Service(settings, log, args.ray, args.no_auth, args.take_over)
    signals = [each for each in interrupts.SIGNALS if signal.getsignal(each) != signal.SIG_IGN]

    def take_signals() -> None:
        loop = asyncio.get_running_loop()
        for number in signals:
            loop.add_signal_handler(number, service.stop)
        loop.add_signal_handler(signal.SIGHUP, service.reload_soon)
        if early_hangups:
            service.reload_soon()

    try:
        asyncio.run(service.run(take_signals))
    finally:
        log.close()
