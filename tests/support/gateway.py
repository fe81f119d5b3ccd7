"""Run `ckptscope serve` for a test, and talk to it."""

import http.client
import json
import os
import sys
from contextlib import closing, suppress

import yaml

from ckptscope.checkpoint.admission.gpuroom import MARGIN
from ckptscope.checkpoint.host import procfs
from support.standin import CKPTSCOPE, MIB, ROOT, wait_for

SERVER = [sys.executable, "-S", str(ROOT / "tests" / "support" / "model_server.py"), "${PORT}"]
MODEL_MIB = 32


def model(mib=None, **settings):
    """The settings of a test server, which uses the stand-in GPU if it is given `mib`."""
    return {"cmd": [*SERVER, *([str(mib)] if mib else [])], **settings}


def room_for(world, count):
    """Make the stand-in GPU hold that many models of MODEL_MIB, and the contexts of a few more."""
    world.set("capacity", ((MODEL_MIB + 5) * count + 20) * MIB + MARGIN)
    world.faults("alone")


def kill_servers(folder):
    """Kill whatever the gateways that kept their state below that folder have left running."""
    for record in folder.glob("**/serve/*/*.json"):
        with suppress(OSError):
            os.killpg(json.loads(record.read_text())["pid"], 9)


def is_gone(pid):
    return not (found := procfs.stat(pid)) or found.state == "Z"


def text_of(stream):
    """The tokens of a streamed answer, which must be complete."""
    *events, last = (line[6:] for line in stream.decode().splitlines() if line)
    assert last == "[DONE]"
    return "".join(json.loads(event)["choices"][0]["delta"]["content"] for event in events)


class Gateway:
    def __init__(self, world, models, *flags, env=None, under=(), **settings):
        self.world, self.flags, self.under = world, flags, under
        self.file, self.log = world.folder / "models.yaml", world.folder / "log"
        self.env = {"XDG_STATE_HOME": str(world.folder / "state"), **(env or {})}
        if criu := os.getenv("CKPTSCOPE_CRIU"):
            self.env["CKPTSCOPE_CRIU"] = criu
        self.headers = {}
        self.configure(models, **settings)
        self.start()

    def configure(self, models, **settings):
        self.file.write_text(yaml.safe_dump({"models": models, **settings}, sort_keys=False))

    def reload(self, models, **settings):
        self.configure(models, **settings)
        return self.ask("/admin/reload", b"")

    def take_over(self):
        """Start its successor, which has the log from now on. Return the old gateway's process."""
        old = self.popen
        self.start("--take-over")
        return old

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def start(self, *flags):
        command = [*CKPTSCOPE, "serve", self.file, "--listen", "127.0.0.1:0", *self.flags, *flags]
        if self.log.exists():
            self.log.rename(f"{self.log}.{len(self.world.started)}")
        with self.log.open("w") as log:
            self.popen = self.world.popen([*self.under, *command], self.env, stdout=log)
        wait_for(lambda: self.events("listening") or self.popen.poll() is not None, 90)
        self.url = self.events("listening")[0]["url"]

    def events(self, kind, **fields):
        lines = self.log.read_text().split("\n")[:-1]
        wanted = (fields | {"event": kind}).items()
        return [event for event in map(json.loads, lines) if wanted <= event.items()]

    def connect(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=100)

    def open(self, path, body=None, method=None, **headers):
        """The response, with its body unread. Closing it hangs up."""
        body = json.dumps(body) if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection = self.connect()
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, body, {"Connection": "close", **self.headers, **headers})
        return connection.getresponse()

    def ask(self, path, body=None, status=200, **options):
        with closing(self.open(path, body, **options)) as response:
            answer = response.read()
            assert response.status == status, answer
            return json.loads(answer) if "json" in response.headers["Content-Type"] else answer

    def stream(self, name, **fields):
        return self.open("/v1/chat/completions", {"model": name, "stream": True, **fields})

    def chat(self, name, **fields):
        """Ask for three tokens, and check them."""
        with closing(self.stream(name, **fields)) as response:
            body = response.read()
            assert response.status == 200, body
            assert text_of(body) == "ok ok ok "

    def row(self, name):
        return self.ask("/status")["models"][name]

    def settled(self):
        """Each model's state, once none is moving."""

        def states():
            rows = self.ask("/status")["models"]
            moving = any(row["moving_to"] for row in rows.values())
            return not moving and {name: row["state"] for name, row in rows.items()}

        return wait_for(states)
