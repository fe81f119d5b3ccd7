"""A gateway under load, to which everything happens. Usage: soak.py LIBRARIES FOLDER REQUESTS SEED

Run it in pid and mount namespaces of its own: it mounts a small disk, and takes every process that
it sees for its own. The seed decides the requests and the mishaps, though not their timing.
"""

import http.client
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from ckptscope import Store
from ckptscope.checkpoint.admission.gpuroom import MARGIN
from ckptscope.checkpoint.host import procfs
from support.gateway import Gateway, is_gone, model, text_of
from support.standin import CKPTSCOPE, MIB, World, wait_for

NAMES = [f"m{number}" for number in range(16)]
KINDS = [{}, {"replicas": {"max": 2}, "concurrency": 2}, {"park": False}, {"priority": 1}, {}]
KINDS += [{"swap": "staging"}, {"ttl": 2}, {"swap": "restart"}]
MODEL_MIB, DISK_MIB, CLIENTS = 4, 256, 8
LIMITS = {"timeout": 5, "start_timeout": 30, "stop_timeout": 1}
# A hung server keeps its room for its timeout, one probe of 5 s, and its stop.
DEADLINE_S = LIMITS["timeout"] + 5 + LIMITS["stop_timeout"] + LIMITS["start_timeout"]


class Result(NamedTuple):
    nonce: int
    name: str
    began: float
    ended: float
    error: str | None


class Soak:
    def __init__(self, world, total, seed):
        self.world, self.total, self.chance = world, total, random.Random(seed)
        self.disk, self.ledger = world.folder / "disk", world.folder / "ledger"
        self.disk.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}M", "none", self.disk]
        subprocess.run(mount, check=True)
        world.set("capacity", 80 * MIB + MARGIN)
        world.faults("alone")
        self.models = {
            name: model(MODEL_MIB, env={"NAME": name, "LEDGER": str(self.ledger)}, **LIMITS, **kind)
            for name, kind in zip(NAMES, itertools.cycle(KINDS))
        }
        self.top = {"store": str(self.disk / "store"), "host_ram": "48MiB", "turn": 0.2, "drain": 5}
        env = {"XDG_STATE_HOME": str(self.disk / "state"), "PYTHONFAULTHANDLER": "1"}
        self.gateway = Gateway(world, self.models, env=env, **self.top)
        weights = [1 / rank**1.5 for rank in range(1, len(NAMES) + 1)]
        self.plan = enumerate(NAMES + self.chance.choices(NAMES, weights, k=total - len(NAMES)))
        self.results, self.wrong, self.done = [], [], Counter()
        self.excuses = []  # a model or None for all, and when its requests may fail
        self.predecessors, self.most = [], Counter()
        self.is_up = threading.Event()
        self.is_up.set()

    def client(self):
        for nonce, name in self.plan:
            self.is_up.wait()
            began, error = time.monotonic(), None
            try:
                self.ask(nonce, name)
            except (OSError, http.client.HTTPException) as failure:
                error = repr(failure)
            self.results.append(Result(nonce, name, began, time.monotonic(), error))

    def ask(self, nonce, name):
        body = {"model": name, "nonce": nonce, "max_tokens": 2, "stream": bool(nonce % 2)}
        with closing(self.gateway.open("/v1/chat/completions", body)) as response:
            raw = response.read()
        if response.status != 200:
            raise OSError(response.status, raw.decode())
        first = json.loads(raw.splitlines()[0].removeprefix(b"data: "))
        text = text_of(raw) if body["stream"] else first["choices"][0]["message"]["content"]
        if (first["name"], text) != (name, "ok ok "):
            self.wrong.append((name, raw))

    def one_in(self, *states):
        """The name and the status of some server that is in one of those states."""

        def found():
            rows = self.gateway.ask("/status")["models"].items()
            return [(n, row) for n, row in rows if row["state"] in states and not row["moving_to"]]

        return self.chance.choice(wait_for(found))

    def tell(self, row, path, body=None):
        """Send a request to the server itself. It may be gone by now, or suspended."""
        connection = http.client.HTTPConnection("127.0.0.1", row["port"], timeout=2)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("POST", path, body)
            connection.getresponse().read()

    def harm(self, action):
        """Do something to a server that it does not survive, and ask for it until it is gone."""
        name, row = self.one_in("running")
        began, deadline = time.monotonic(), time.monotonic() + 2 * DEADLINE_S
        with suppress(ProcessLookupError):
            action(row)
        while not is_gone(row["pid"]) and self.is_sick(name, row):
            assert time.monotonic() < deadline, f"{name} is never cleared away"
        self.excuses.append((name, began, time.monotonic()))

    def is_sick(self, name, row):
        with closing(self.gateway.open("/v1/chat/completions", {"model": name})) as response:
            return response.status != 200 or json.load(response)["id"] != row["pid"]

    def reload(self):
        name = self.chance.choice(NAMES)
        self.models[name]["env"]["EDITION"] = str(self.done["reload"])
        assert self.gateway.reload(self.models, **self.top)["changed"] == [name]

    def reload_a_bad_file(self):
        self.gateway.configure({"m0": {"ttl": "soon"}})
        self.gateway.ask("/admin/reload", b"", 400)
        self.gateway.configure(self.models, **self.top)

    def hand_over(self):
        self.predecessors.append(self.gateway.take_over())

    def kill_the_gateway(self):
        self.is_up.clear()
        began = time.monotonic()
        self.gateway.kill()
        self.gateway.start()
        self.excuses.append((None, began, time.monotonic()))
        self.is_up.set()

    def hang_a_server(self):
        self.harm(lambda row: self.tell(row, "/hang"))

    def stop_a_server_by_signal(self):
        self.harm(lambda row: os.kill(row["pid"], signal.SIGSTOP))

    def leak_and_crash(self):
        self.harm(
            lambda row: (self.tell(row, "/leak", b"8"), time.sleep(1), os.kill(row["pid"], 9))
        )

    def leak(self):
        _, row = self.one_in("running")
        if row["gpu_bytes"] < 24 * MIB:
            self.tell(row, "/leak", b"4")

    def suspend_by_hand(self):
        self.world.run([*CKPTSCOPE, "suspend", "--pid", self.one_in("running")[1]["pid"]])

    def resume_by_hand(self):
        pid = self.one_in("parked", "host", "store")[1]["pid"]
        self.world.run([*CKPTSCOPE, "resume", "--pid", pid])

    def fill_the_disk(self):
        with suppress(OSError), (self.disk / "filler").open("wb", 0) as filler:
            while True:
                filler.write(bytes(MIB))
        self.await_requests(min(len(self.results) + 100, self.total))
        (self.disk / "filler").unlink()

    def await_requests(self, count):
        while len(self.results) < count and not any(each.done() for each in self.clients):
            time.sleep(0.05)

    def measure(self):
        pid = self.gateway.popen.pid
        now = {"memory_mib": procfs.memory_bytes(pid, "RssAnon") // MIB}
        now["threads"] = len(os.listdir(f"/proc/{pid}/task"))
        now["descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
        now["disk_mib"] = shutil.disk_usage(self.disk).used // MIB
        self.most |= Counter(now)
        return now

    def run(self):
        """In the last third the gateway is not replaced, so that a leak of its own would show."""
        replacements = [self.hand_over, self.kill_the_gateway]
        others = [self.reload, self.reload_a_bad_file, self.fill_the_disk, self.leak]
        others += [self.hang_a_server, self.stop_a_server_by_signal, self.leak_and_crash]
        others += [self.suspend_by_hand, self.resume_by_hand]
        rounds = max(1, self.total // 1500)
        mishaps = []
        for number in range(rounds):
            kinds = others + replacements * 2 * (number < max(1, 2 * rounds // 3))
            mishaps += self.chance.sample(kinds, len(kinds))
        with ThreadPoolExecutor(CLIENTS) as pool:
            self.clients = [pool.submit(self.client) for _ in range(CLIENTS)]
            try:
                for number, mishap in enumerate(mishaps, 1):
                    self.await_requests(number * self.total // (len(mishaps) + 1))
                    mishap()
                    self.done[mishap.__name__] += 1
                    if mishap in replacements:
                        first = self.measure()
                    self.measure()
            except BaseException:
                list(self.plan)
                print("The gateway's exit status:", self.gateway.popen.poll(), file=sys.stderr)
                raise
            finally:
                self.is_up.set()
        assert [each.result() for each in self.clients] == [None] * CLIENTS
        return {"last_gateway": [first, self.measure()], "most": self.most, "mishaps": self.done}

    def is_excused(self, result):
        return any(
            name in (None, result.name) and began < result.ended and result.began < ended
            for name, began, ended in self.excuses
        )

    def judge(self):
        """Stop the gateway, and check what is left."""
        rows = self.gateway.ask("/status")["models"].values()
        assert not any(row["in_flight"] or row["waiting"] for row in rows), rows
        self.gateway.popen.terminate()
        assert {each.wait(60) for each in (self.gateway.popen, *self.predecessors)} == {0}
        runs = Counter(map(int, self.ledger.read_text().split()))
        failed = [each for each in self.results if each.error]
        lines = (line for log in self.world.folder.glob("log*") for line in log.open())
        events = [json.loads(line) for line in lines if '"request",' not in line[:60]]
        with suppress(AssertionError):
            wait_for(lambda: not living(), 5)
        return {
            "requests": len(self.results),
            "failed": len(failed),
            "slowest_s": round(max(each.ended - each.began for each in self.results), 1),
            "moves": Counter(f"{e['from']}>{e['to']}" for e in events if e["event"] == "swap"),
            "notices": Counter(e["message"][:150] for e in events if e["event"] == "notice"),
            "faults": {
                "wrong answers": self.wrong,
                "run twice": [nonce for nonce, count in runs.items() if count > 1],
                "never run": [r for r in self.results if not (r.error or runs[r.nonce])],
                "failed without cause": [r for r in failed if not self.is_excused(r)],
                "late": [r for r in self.results if r.ended - r.began > DEADLINE_S],
                "stranded": living(),
                "pinned": [pin.name for pin in Store(self.top["store"]).pins()],
                "records": [path.name for path in self.disk.glob("state/**/*.json")],
            },
        }


def living():
    others = (pid for pid in procfs.numbered("/proc") if pid not in (1, os.getpid()))
    return [procfs.read(f"/proc/{pid}/cmdline") for pid in others if not is_gone(pid)]


if __name__ == "__main__":
    libraries, folder, total, seed = sys.argv[1:]
    assert os.getppid() == 1 and os.getpid() < 10, "it needs a pid namespace of its own"
    soak = Soak(World(Path(libraries), Path(folder)), int(total), int(seed))
    print(json.dumps(soak.run() | soak.judge(), default=repr))
