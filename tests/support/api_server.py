"""A server that speaks the odd corners of HTTP and of the OpenAI API. Usage: api_server.py PORT"""

import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

responses = {}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self, value, status=200, **headers):
        body = json.dumps(value).encode()
        self.send_response(status)
        headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
        for name, text in (headers | {"Access-Control-Allow-Origin": "*"}).items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        if url.path == "/redirect":
            self.answer({}, 307, Location=query["to"].replace("HOST", self.headers["Host"]))
        elif url.path == "/stream":
            self.stream(query)
        elif url.path == "/v1/responses":
            made = {"id": f"resp_{os.getpid()}_{len(responses)}", "pid": os.getpid()}
            responses[made["id"]] = made | {"usage": {"input_tokens": 5, "output_tokens": 7}}
            self.answer(responses[made["id"]])
        elif url.path.startswith("/v1/responses/"):
            found = responses.get(url.path.split("/")[3])
            self.answer(found, 200 if found else 404)
        else:
            seen = {"path": self.path, "body": body.decode("latin-1"), "pid": os.getpid()}
            self.answer(seen | {"headers": self.headers.items()})

    do_POST = do_DELETE = do_GET

    def stream(self, query):
        """One token, and once the file `hold` exists, its end. With `cut` it hangs up instead."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self.chunk(b'data: {"choices": [{"delta": {"content": "ok"}}], "usage": null}\n\n')
        while not os.path.exists(query.get("hold", "/")):
            time.sleep(0.02)
        if "cut" in query:
            self.close_connection = True
            return
        self.chunk(b'data: {"usage": {"prompt_tokens": 11, "completion_tokens": 1}}\n\n')
        self.chunk(b"")

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def log_message(self, *_):
        pass


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
