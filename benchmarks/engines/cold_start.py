"""Start a real engine from its snapshot. Needs a GPU, root and CRIU; see real_engines.py too.

    python benchmarks/engines/cold_start.py vllm [PART...]

warm      starts from the page cache, to the first token, with the time of each step
cold      the same with the store dropped from the page cache, beside the disk's own time
replicas  two at once, each of which answers while the other is stopped
remote    push to file://, pull into an empty store, and start without weights or compile caches
serve     the gateway saves it, and then starts it from that. Not done by default
plain     plain starts with full and with empty compile caches. Not done by default

The model and the caches are only hidden, in a mount namespace. The disk needs room for two stores.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from real_engines import KINDS, OFFLINE, Client, Engine, command, given_command

from ckptscope.checkpoint.host import killing, procfs
from ckptscope.text import size

sys.path.append(str(Path(__file__).resolve().parents[1]))
from criu_cold_start import disk_seconds, evict, on_disk

READS_IN_FLIGHT = 64
CKPTSCOPE = (sys.executable, "-m", "ckptscope")
# The same command, but CRIU restores all of the memory itself.
CRIU_ALONE = (
    *(sys.executable, "-c"),
    "from ckptscope.snapshots.criu import bulk; bulk.PART = ''; import ckptscope.__main__",
)


def hiding(folders: Sequence[Path]) -> list[str]:
    """Return the start of a command that sees those folders as empty."""
    mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(each))}; " for each in folders)
    return ["unshare", "--mount", "--propagation=private", "sh", "-ec", f'{mounts}exec "$@"', "sh"]


def compile_caches() -> list[Path]:
    found = [Path.home() / name for name in (".cache", ".triton", ".nv")]
    found += Path(tempfile.gettempdir()).glob("torchinductor_*")
    named = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT")
    found += [Path(os.environ[name]) for name in named if name in os.environ]
    folders = {each for each in found if each.is_dir()}
    return sorted(each for each in folders if not folders & {*each.parents})


class Replica(Client):
    def __init__(self, started: dict[str, Any], old_port: int) -> None:
        super().__init__(f"http://127.0.0.1:{started['ports'][str(old_port)]}")
        self.started = started
        self.tree = killing.identified([started["pid"], *procfs.descendants(started["pid"])])


class Bench:
    def __init__(self, kind: str, folder: Path, cache_gib: float) -> None:
        self.kind, self.folder, self.cache_gib = kind, folder, cache_gib
        self.store = folder / "store"

    def say(self, text: str) -> None:
        print(f"{self.kind}: {text}", flush=True)

    def snapshot(self, *words: object, under: Sequence[str] = CKPTSCOPE) -> tuple[Any, float]:
        line = [*under, "snapshot", *map(str, words), "--store", str(self.store), "--json"]
        env = os.environ | {"XDG_STATE_HOME": str(self.folder / "state")}
        began = time.perf_counter()
        done = subprocess.run(line, env=env, capture_output=True, text=True, timeout=300)
        if done.returncode:
            raise RuntimeError(f"snapshot {words[0]} failed: {done.stderr}")
        return json.loads(done.stdout), time.perf_counter() - began

    def save(self) -> None:
        with closing(Engine(self.kind, self.folder / "engine.log", self.cache_gib)) as engine:
            self.say(f"first token under `run --direct` after {engine.await_first_token():.1f} s")
            self.port, self.expected = engine.port, engine.answer()
            saved, seconds = self.snapshot("save", "s", "--pid", engine.pid, "--stop")
        place = self.store / "snapshots" / "s"
        sizes = {
            kind: f"{len(files)} of {size(sum(file.stat().st_size for file in files))}"
            for kind in ("pages", "rest-pages", "made", "core")
            for files in [[*place.glob(f"{kind}-*")]]
        }
        self.say(f"saved in {seconds:.1f} s; chunks {size(saved['chunk_bytes'])}; {sizes}")
        for note in saved["notes"]:
            self.say(note)

    @contextmanager
    def replica(
        self, under: Sequence[str] = CKPTSCOPE
    ) -> Iterator[tuple[Replica, dict[str, float]]]:
        """Give a replica that has answered rightly, and the seconds of each step to that."""
        log = self.folder / f"{os.urandom(4).hex()}.log"
        began = time.perf_counter()
        words = ["start", "s", f"--port={self.port}=0", "--log", log, "--wait", 20]
        started, seconds = self.snapshot(*words, under=under)
        replica = Replica(started, self.port)
        try:
            replica.complete([100], 1)
            total, steps = time.perf_counter() - began, started["seconds"]
            steps = {"total": total, "python": seconds - sum(steps.values()), **steps}
            assert replica.answer() == self.expected, "the answer differs"
            yield replica, steps | {"token": total - seconds}
        except BaseException:
            print(log.read_text()[-1500:])
            raise
        finally:
            killing.kill_trees(killing.remaining(replica.tree))

    def starts(
        self, label: str, count: int, under: Sequence[str] = CKPTSCOPE, cold: bool = False
    ) -> None:
        runs = []
        for _ in range(count):
            if cold:
                evict(self.store)
            with self.replica(under) as (_, steps):
                runs.append(steps)
        medians = (f"{step} {statistics.median(run[step] for run in runs):.2f}" for step in runs[0])
        each = ", ".join(f"{run['total']:.2f}" for run in runs)
        self.say(f"{label}: {each} s. Medians: {', '.join(medians)}")

    def warm(self) -> None:
        self.starts("a first start, which also fills the page cache", 1)
        self.starts("from the page cache", 5)
        self.starts("with all memory restored by CRIU", 2, CRIU_ALONE)

    def cold(self) -> None:
        evict(self.store)
        seconds = disk_seconds(self.store, READS_IN_FLIGHT)
        self.say(f"the disk alone reads its {size(on_disk(self.store))} in {seconds:.2f} s")
        self.starts("from a cold disk", 1, cold=True)

    def replicas(self) -> None:
        with self.replica() as (first, _), self.replica() as (second, _):
            ids = [each.complete([100], 1)["id"] for each in (first, second)]
            assert ids[0] != ids[1], ids
            for asked, other in ((first, second), (second, first)):
                killing.send(other.tree, signal.SIGSTOP)
                asked.varied_requests(12)
                assert asked.answer() == self.expected
                killing.send(other.tree, signal.SIGCONT)
            with first.streaming(2) as ones, second.streaming(2) as others:
                time.sleep(2)
            assert all(ones + others)
            moved = sum(int(old) != new for old, new in second.started["ports"].items())
            self.say(
                "two replicas each answered while the other was stopped, and then at once. The "
                f"second had {moved} ports and {len(second.started['sockets'])} sockets moved"
            )

    def remote(self) -> None:
        url = (self.folder / "bucket").as_uri()
        pushed, out = self.snapshot("push", "s", url)
        shutil.rmtree(self.store)
        _, back = self.snapshot("pull", "s", url)
        shutil.rmtree(self.folder / "bucket")
        self.say(f"{size(pushed['copied_bytes'])} pushed in {out:.1f} s, pulled in {back:.1f} s")
        models = [Path(w) for w in given_command(self.kind) if Path(w, "config.json").exists()]
        assert models, "its command names no model's folder"
        hidden = [*models, *compile_caches()]
        with self.replica([*hiding(hidden), *CKPTSCOPE]) as (replica, steps):
            replica.varied_requests(12)
        carried = len([*self.folder.glob("state/ckptscope/made/*")])
        self.say(
            f"the same answers without {', '.join(map(str, hidden))}, after {steps['total']:.2f} s "
            f"and with {carried} carried files"
        )

    def serve(self) -> None:
        words = command(self.kind, "${PORT}", self.cache_gib, "m", graphs=True)
        model = {"cmd": words, "snapshot": True, "env": OFFLINE}
        settings, log = self.folder / "models.yaml", self.folder / "events"
        settings.write_text(json.dumps({"models": {"m": model}, "store": f"{self.store}-of-serve"}))
        with log.open("w") as output:
            gateway = subprocess.Popen(
                [*CKPTSCOPE, "serve", settings, "--listen", "127.0.0.1:0"],
                env=os.environ | {"XDG_STATE_HOME": str(self.folder / "state")},
                stdout=output,
            )
        try:
            while not log.read_text().endswith("\n") and gateway.poll() is None:
                time.sleep(0.1)
            client = Client(json.loads(log.read_text().splitlines()[0])["url"])
            expected, seconds = client.answer(), []
            for _ in range(3):
                client.post("/admin/models/m/unload").close()
                began = time.perf_counter()
                client.complete([100], 1)
                seconds.append(round(time.perf_counter() - began, 2))
                assert client.answer() == expected, "the answer differs"
            self.say(f"under `serve`, from a request to its first token: {seconds} s")
        finally:
            gateway.terminate()
            gateway.wait()
            for event in map(json.loads, log.read_text().splitlines()):
                if event.get("from") == "stopped":
                    self.say(f"steps: {event['steps']}")

    def plain(self) -> None:
        for label, under in (("full", []), ("empty", hiding(compile_caches()))):
            with closing(Engine(self.kind, self.folder / "plain.log", self.cache_gib, under)) as it:
                self.say(f"a plain start with {label} caches: {it.await_first_token():.1f} s")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    usual = ["warm", "replicas", "cold", "remote"]
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--folder", default="/var/tmp", help="on the disk that is to be measured")
    parser.add_argument("--cache-gib", type=float, default=8)
    args = parser.parse_args()
    if unknown := {*(parts := args.parts or usual)} - {*usual, "serve", "plain"}:
        parser.error(f"there is no part {', '.join(unknown)}")
    failures = 0
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        bench = Bench(args.kind, Path(folder), args.cache_gib)
        if {*parts} & {*usual}:
            bench.save()
        for part in parts:
            try:
                getattr(bench, part)()
            except Exception:  # the other parts still have something to tell
                traceback.print_exc(-3)
                failures += 1
    return failures


if __name__ == "__main__":
    sys.exit(main())
