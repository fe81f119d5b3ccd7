"""Cold starts from a store, beside stock CRIU and a plain start. Needs root and CRIU 4.

Every time is that of the whole command, and every start's answer is compared with the original's.
The parts, which fail independently:

  smoke          1 GiB through every way in and out of a store, on both data paths
  random         8 GiB of random data: `snapshot start` on the direct path, and stock CRIU
  random-others  the same on the staging path, and by a plain CRIU dump with a store
  llama          a 7B server to its first token, warm and cold; its memory; replicas; a LoRA step
  llama-stock    the same server by stock CRIU
  llama-plain    the same server started anew, from safetensors
  engine         what the 70 GiB engine of programs.py takes on disk

Usage: python benchmarks/criu_cold_start.py [--plugins CRIU_PLUGIN_FOLDER] PART...
"""

import argparse
import ctypes
import json
import logging
import mmap
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from timing import spread

import ckptscope
from ckptscope.checkpoint.host import killing, procfs
from ckptscope.checkpoint.shim import channel
from ckptscope.snapshots.criu import program
from ckptscope.text import GIB, MIB, parse_size, size

ROUNDS = 3
HERE = Path(__file__).resolve().parent
STORE = Path("store")
SERVERS = [sys.executable, str(HERE / "cold_servers.py")]
_PR_SET_CHILD_SUBREAPER = 36
_PATIENCE_S = 90
args = argparse.Namespace()


def ask(port: int, path: str = "/") -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=_PATIENCE_S) as reply:
        return str(reply.read().decode())


def end(*pids: int) -> None:
    killing.kill_trees(pids)
    for pid in pids:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
        deadline = time.monotonic() + 5
        while os.path.exists(f"/proc/{pid}") and time.monotonic() < deadline:
            time.sleep(0.005)


class Server:
    """A server that has given its first answer. With options in `how`, it has the shim."""

    def __init__(self, command: list[str], *rest: str, **how: Any) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        began, start = time.perf_counter(), ckptscope.launch if how else subprocess.Popen
        with open("server.log", "ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = start(
                [*command, str(self.port), *rest], start_new_session=True, **streams, **how
            )
        self.pid, self.answer = process.pid, ""
        while not self.answer:
            assert process.poll() is None, Path("server.log").read_text()[-2000:]
            assert time.perf_counter() - began < _PATIENCE_S, "it does not answer"
            with suppress(OSError):
                self.answer = ask(self.port)
            time.sleep(0.01)
        self.seconds = time.perf_counter() - began
        assert self.answer.startswith(("token", "0 wrong")), self.answer

    def check(self, port: int = 0) -> None:
        answer = ask(port or self.port)
        assert answer == self.answer, f"it said {self.answer}, and now {answer}"


def random_server(length: int, **how: Any) -> Server:
    return Server([*SERVERS, "random", str(length)], **how)


def run(*command: object) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=_PATIENCE_S)
    assert not done.returncode, done.stderr[-2000:]
    return time.perf_counter() - began, done.stdout


def tool(*words: object) -> tuple[float, Any]:
    seconds, printed = run(sys.executable, "-m", "ckptscope", *words, "--json")
    return seconds, json.loads(printed)


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def on_disk(folder: Path) -> int:
    return sum(path.stat().st_blocks * 512 for path in files_in(folder))


def evict(folder: Path) -> None:
    for path in files_in(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_seconds(folder: Path, in_flight: int) -> float:
    """How long the disk takes over these files, by direct reads of 2 MiB."""
    pieces = [(p, at) for p in files_in(folder) for at in range(0, p.stat().st_size, 2 * MIB)]

    def read(share: list[tuple[Path, int]]) -> None:
        # Into small pages, each read would reach the disk as hundreds of segments.
        memory = mmap.mmap(-1, 4 * MIB, mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        aligned = -ctypes.addressof(ctypes.c_char.from_buffer(memory)) % (2 * MIB)
        buffer = memoryview(memory)[aligned : aligned + 2 * MIB]
        for path, offset in share:
            fd = os.open(path, os.O_RDONLY | os.O_DIRECT)
            os.preadv(fd, [buffer], offset)
            os.close(fd)

    began = time.perf_counter()
    with ThreadPoolExecutor(in_flight) as pool:
        [*pool.map(read, [pieces[first::in_flight] for first in range(in_flight)])]
    return time.perf_counter() - began


def direct_says(pid: int, phase: str) -> str:
    shim = channel.ask(pid)
    if not shim or not (did := shim.direct.outcomes.get(phase)):
        return "no direct path"
    return did.why_not or f"direct: {size(did.moved_bytes)} moved in {did.duration_ns / 1e9:.2f} s"


def save(server: Server, name: str, *flags: str) -> None:
    seconds, saved = tool("snapshot", "save", name, "-p", server.pid, "--store", STORE, *flags)
    rest = saved["stored_bytes"] - saved["chunk_bytes"]
    print(f"  save: {seconds:.2f} s; {size(saved['chunk_bytes'])} of chunks, {size(rest)} by CRIU")


def start(server: Server, name: str, *flags: str) -> tuple[float, float, int]:
    """Return the seconds until it runs and until it has answered, and its pid."""
    began = time.perf_counter()
    seconds, replica = tool("snapshot", "start", name, "--store", STORE, "--log", "log", *flags)
    server.check(replica["ports"][str(server.port)])
    return seconds, time.perf_counter() - began, replica["pid"]


def starts(label: str, once: Callable[[], tuple[float, float, int]], rounds: int = ROUNDS) -> None:
    times = []
    for _ in range(rounds):
        *seconds, pid = once()
        times.append(seconds)
        last = direct_says(pid, "restore")
        end(pid)
    running, answered = zip(*times, strict=True)
    print(f"  {label}: running {spread(running)}, answered {spread(answered)}; {last}")


def show_steps(name: str) -> None:
    """Start it once more, to say when each step begins."""
    began, steps = time.perf_counter(), {}

    def note(step: str, *_: int) -> None:
        steps.setdefault(step, f"{step} at {time.perf_counter() - began:.2f}")

    with resume_logged():
        replica = ckptscope.Store(STORE, progress=note).start(name, log="log")
    print(f"  steps: {', '.join(steps.values())}, done at {time.perf_counter() - began:.2f}")
    end(replica.pid)


@contextmanager
def resume_logged() -> Iterator[None]:
    logger, handler = logging.getLogger("ckptscope"), logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("    %(message)s"))
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def by_criu(label: str, server: Server, rounds: int = ROUNDS) -> None:
    """Dump it and restore it by a plain CRIU, with its CUDA plugin and our stand-in utility."""
    images = Path(tempfile.mkdtemp(dir="."))
    criu = [program.find(), "-D", images, *(["-L", args.plugins] if args.plugins else [])]
    seconds, _ = run(*criu, "dump", "-t", server.pid)
    end(server.pid)
    print(f"  {label} dump: {seconds:.2f} s, {size(on_disk(images))}")

    def restore() -> tuple[float, float, int]:
        began = time.perf_counter()
        seconds, _ = run(*criu, "restore", "--restore-detached")
        server.check()
        return seconds, time.perf_counter() - began, server.pid

    starts(f"{label}, warm", restore, rounds)
    shutil.rmtree(images)


def suspend_to_store(pid: int) -> None:
    def own() -> str:
        return size(procfs.memory_bytes(pid, "RssAnon") + procfs.memory_bytes(pid, "RssShmem"))

    running = own()
    out, _ = tool("suspend", "-p", pid, "--store", STORE)
    print(f"  suspend --store: {out:.2f} s, {size(on_disk(STORE))} on disk", end="; ")
    print(f"own memory {running} running, {own()} now; {direct_says(pid, 'checkpoint')}")
    back, _ = tool("resume", "-p", pid)
    print(f"  resume: {back:.2f} s; {direct_says(pid, 'restore')}")


def smoke() -> None:
    length = min(args.size, GIB)

    def through_snapshots(direct: bool) -> None:
        server = random_server(length, direct=direct)
        suspend_to_store(server.pid)
        save(server, f"direct-{direct}")
        server.check()
        flags = ["--port", f"{server.port}=0"]
        starts("beside the original", lambda: start(server, f"direct-{direct}", *flags), 1)
        end(server.pid)
        show_steps(f"direct-{direct}")

    attempt("staging path", lambda: through_snapshots(False))
    attempt("direct path", lambda: through_snapshots(True))
    attempt(
        "plain CRIU with a store",
        lambda: by_criu("plain CRIU", random_server(length, direct=True, store=STORE), 1),
    )


def random_from_snapshot(direct: bool) -> None:
    server = random_server(args.size, direct=direct)
    save(server, "random", "--stop")
    end(server.pid)
    starts(f"snapshot start, {direct=}, warm", lambda: start(server, "random"))
    show_steps("random")
    shutil.rmtree(STORE)


def random() -> None:
    attempt("snapshot", lambda: random_from_snapshot(True))
    attempt("stock", lambda: by_criu("stock CRIU", random_server(args.size)))


def random_others() -> None:
    attempt("staging path", lambda: random_from_snapshot(False))
    attempt("plain", lambda: by_criu("CRIU", random_server(args.size, direct=True, store=STORE)))


def second_snapshot(server: Server) -> None:
    _, _, server.pid = start(server, "llama")
    before = on_disk(STORE / "chunks")
    server.answer = ask(server.port, "/lora")
    save(server, "adapted")
    added = on_disk(STORE / "chunks") - before
    print(f"  after LoRA: all chunks grew by {size(added)}, {added / before:.1%}", end="; ")
    print(direct_says(server.pid, "checkpoint"))
    end(server.pid)
    starts("after LoRA", lambda: start(server, "adapted"), 1)


def llama() -> None:
    server = Server(args.llama, direct=True)
    print(f"  {server.answer}")
    suspend_to_store(server.pid)
    save(server, "llama", "--stop")
    end(server.pid)
    starts("snapshot start, warm", lambda: start(server, "llama"))
    show_steps("llama")

    def replicas() -> None:
        pids = [start(server, "llama", *flags)[2] for flags in ([], [f"--port={server.port}=0"])]
        server.check()
        print(f"  two replicas answer alike, side by side: {pids}")
        end(*pids)

    attempt("replicas", replicas)

    def cold() -> tuple[float, float, int]:
        evict(STORE)
        return start(server, "llama")

    starts("snapshot start, cold", cold)
    evict(STORE)  # last, so that a cache below this machine would favour the disk's figure
    disk = ", ".join(f"{disk_seconds(STORE, n):.2f} s with {n}" for n in (4, 16, 64))
    print(f"  the disk alone, for those {size(on_disk(STORE))}: {disk} reads in flight")
    second_snapshot(server)


def llama_stock() -> None:
    by_criu("stock CRIU", Server(args.llama))


def llama_plain() -> None:
    original, folder = Server(args.llama), Path("weights").resolve()
    ask(original.port, f"/export{folder}")
    end(original.pid)

    def anew() -> tuple[float, float, int]:
        server = Server(args.llama, str(folder))
        print(f"  {ask(server.port, '/start')}")
        if server.answer != original.answer:
            print(f"  it said {original.answer}, and from safetensors {server.answer}")
        return server.seconds, server.seconds, server.pid

    starts("plain start, warm", anew)
    evict(folder)
    starts(f"plain start, cold, one run, {size(on_disk(folder))}", anew, 1)


def engine() -> None:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = ckptscope.launch(args.engine, direct=True, **pipes)
    assert process.stdin and process.stdout and process.stdout.readline()

    def check() -> str:
        print("check", file=process.stdin, flush=True)
        return str(process.stdout and process.stdout.readline())

    before = check()
    suspend_to_store(process.pid)
    assert before and check() == before
    print("  its results are the same")


def attempt(label: str, work: Callable[[], None]) -> None:
    try:
        work()
    except Exception:
        args.failed = True
        print(f"  FAILED, {label}: {traceback.format_exc(limit=-2)[-2500:]}")
        killing.kill_trees(procfs.descendants(os.getpid()))


def main() -> int:
    functions = smoke, random, random_others, llama, llama_stock, llama_plain, engine
    parts = {each.__name__.replace("_", "-"): each for each in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--plugins", type=os.path.abspath, help="if CRIU does not find its own")
    parser.add_argument("--size", type=parse_size, default=8 * GIB, help="of the random data")
    parser.add_argument("--llama", type=shlex.split, default=[*SERVERS, "llama"])
    programs = [sys.executable, str(HERE / "programs.py")]
    parser.add_argument("--engine", type=shlex.split, default=[*programs, "engine"])
    parser.parse_args(namespace=args)
    args.failed, origin = False, os.getcwd()
    os.environ[program.VARIABLE] = program.find()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # each restore needs the pid free
    utility = shutil.which("ckptscope-cuda-checkpoint")
    utility = utility or str(Path(sys.executable).with_name("ckptscope-cuda-checkpoint"))
    # Some images have no bytecode and forbid it. Compiling torch would be most of a plain start.
    bytecode = tempfile.TemporaryDirectory()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.setdefault("PYTHONPYCACHEPREFIX", bytecode.name)
    for part in args.parts:
        began = time.perf_counter()
        with tempfile.TemporaryDirectory(dir=origin) as folder:
            os.chdir(folder)
            os.symlink(utility, "cuda-checkpoint")
            os.environ["PATH"] = f"{folder}:{os.environ['PATH']}"
            print(f"{part}:")
            attempt(part, parts[part])
            killing.kill_trees(procfs.descendants(os.getpid()))
            os.chdir(origin)
        print(f"  ({time.perf_counter() - began:.0f} s)")
    bytecode.cleanup()
    return int(args.failed)


if __name__ == "__main__":
    sys.exit(main())
