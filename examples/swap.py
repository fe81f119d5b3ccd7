"""Let two models take turns on one GPU, and time each swap up to the first token.

Usage: python examples/swap.py [SWAPS]
CKPTSCOPE_DIRECT=1 in its environment gives both models the direct path.
"""

import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import NamedTuple

import ckptscope


class Model(NamedTuple):
    job: ckptscope.Job
    port: int
    answer: bytes


def ask(port: int) -> bytes:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/")
        return connection.getresponse().read()


def first_answer(server: subprocess.Popen[bytes], port: int) -> bytes:
    while server.poll() is None:
        try:
            return ask(port)
        except ConnectionError:
            time.sleep(0.2)
    sys.exit("A model's server has exited. It needs a GPU, torch and transformers.")


@contextmanager
def loaded_model() -> Iterator[Model]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    serve = [sys.executable, str(Path(__file__).with_name("serve.py")), str(port)]
    with ckptscope.launch(serve, keep=True) as server:
        try:
            answer = first_answer(server, port)
            yield Model(ckptscope.Job([server.pid], tree=True), port, answer)
        finally:
            server.kill()


def swap(active: Model, waiting: Model) -> None:
    began = time.perf_counter()
    active.job.suspend()
    suspended = time.perf_counter()
    waiting.job.resume(wait=30)
    resumed = time.perf_counter()
    if ask(waiting.port) != waiting.answer:
        sys.exit("The model's answer has changed.")
    answered = time.perf_counter()
    print(
        f"first token after {answered - began:.2f} s: suspend {suspended - began:.2f}, "
        f"resume {resumed - suspended:.2f}, forward pass {answered - resumed:.2f}"
    )


def describe(status: ckptscope.Status) -> None:
    if status.why_not:
        print(f"The last restore was not accelerated: {status.why_not}.")
    else:
        path = "direct" if status.direct else "staging"
        amount = status.accelerated_bytes / 2**30
        print(f"The last restore was accelerated: {amount:.1f} GiB by the {path} path.")


def main(swaps: int) -> None:
    with ExitStack() as stack:
        waiting = stack.enter_context(loaded_model())
        waiting.job.suspend()  # they never need to fit on the GPU together
        active = stack.enter_context(loaded_model())
        for _ in range(swaps):
            swap(active, waiting)
            active, waiting = waiting, active
            time.sleep(1)  # serving; meanwhile the kept buffer is cleared for its next use
        describe(ckptscope.Process(active.job.pids[0]).status())


if __name__ == "__main__":
    count, *rest = sys.argv[1:] or ["6"]
    if rest or not count.isdigit():
        sys.exit(__doc__)
    main(int(count))
