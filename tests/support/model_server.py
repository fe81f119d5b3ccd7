"""A model server for the gateway's tests. Usage: model_server.py PORT [MIB]

With MIB it holds that much on the stand-in GPU, and checks it for every token, so that an answer
blocks while the server is suspended and changes if its data does. With LOAD=late in the
environment, it first uses CUDA for its first token. With WANTS_KEY it refuses other keys. It adds
each request's `nonce` to the file LEDGER, and gives NAME in its answers.

Some paths make it misbehave: /fall-ill, /hang, /leak, and /hang-up.
"""

import contextlib
import functools
import io
import json
import os
import runpy
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

port, mib = int(sys.argv[1]), sys.argv[2:]
seen = {"hangups": 0, "sent": 0, "healthy": True}
one_at_a_time, hung = threading.Lock(), threading.Event()


@functools.cache
def load():
    sys.argv[1:], sys.stdin = mib, io.StringIO()
    return runpy.run_path(Path(__file__).resolve().with_name("target.py"))


@contextlib.contextmanager
def cuda_context():
    with one_at_a_time:
        cuda = load()
        cuda["call"]("cuCtxSetCurrent", cuda["context"])
        yield cuda


def token():
    if not mib:
        return "ok "
    with cuda_context() as cuda:
        return "damaged " if cuda["check"]() else "ok "


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if hung.is_set():
            threading.Event().wait()
        if (key := os.getenv("WANTS_KEY")) and self.headers["Authorization"] != f"Bearer {key}":
            return self.answer({}, 401)
        if self.path == "/health":
            return self.answer({}, 200 if seen["healthy"] else 500)
        if self.path == "/hang-up":
            seen["hangups"] += 1
            self.close_connection = True
            return None
        if self.path == "/hang":
            hung.set()
        if self.path == "/leak":
            with cuda_context() as cuda:
                cuda["allocate"](int(body) << 20)
        if self.path == "/v1/chat/completions":
            return self.complete(json.loads(body))
        seen["healthy"] &= self.path != "/fall-ill"
        request = {"method": self.command, "path": self.path, "body": body.decode("latin-1")}
        self.answer({**request, **seen, "headers": dict(self.headers), "env": dict(os.environ)})

    do_POST = do_PUT = do_GET

    def complete(self, request):
        """Besides OpenAI's fields: `pause` between tokens, and `hold` until that file exists."""
        count, head = request.get("max_tokens", 3), {"model": request["model"], "id": os.getpid()}
        head["name"] = os.getenv("NAME")
        if "nonce" in request:
            with open(os.environ["LEDGER"], "a") as ledger:
                ledger.write(f"{request['nonce']}\n")
        if not request.get("stream"):
            message = {"role": "assistant", "content": "".join(token() for _ in range(count))}
            return self.answer({**head, "choices": [{"index": 0, "message": message}]})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        try:
            for _ in range(count):
                delta = {"content": token() * request.get("repeat", 1)}
                self.event(json.dumps({**head, "choices": [{"index": 0, "delta": delta}]}))
                time.sleep(request.get("pause", 0))
                while not os.path.exists(request.get("hold", "/")):
                    time.sleep(0.05)
            self.event("[DONE]")
            self.wfile.write(b"0\r\n\r\n")
        except OSError:
            seen["hangups"] += 1

    def event(self, text):
        line = f"data: {text}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
        seen["sent"] += len(line)

    def log_message(self, *_):
        pass


if mib and os.getenv("LOAD") != "late":
    load()
ThreadingHTTPServer.request_queue_size = 1024
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
