"""PORT API COUNT: a tree of ranks, each of which has mapped its neighbour's memory.

For each request, every rank adds one to the number in that memory. The answer is the numbers as
their owners see them.
"""

import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

port, api, count = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
entry, exit_ = (end.detach() for end in socket.socketpair())
command = [sys.executable, Path(__file__).with_name("allocator.py")]
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
ranks = [subprocess.Popen(command, pass_fds=[entry, exit_], **pipes) for _ in range(count)]


def ask(rank, code):
    print(code, file=rank.stdin, flush=True)
    return rank.stdout.readline().strip()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        for rank in ranks:
            ask(rank, "write(theirs, bytes([read(theirs, 1)[0] + 1]))")
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join(ask(rank, "read(ours, 1)[0]") for rank in ranks).encode())

    def log_request(self, *_):
        pass


for rank in ranks:
    rank.stdout.readline()
for owner, importer in zip(ranks, ranks[1:] + ranks[:1], strict=True):
    if api == "legacy":
        handle = ask(owner, "legacy_handle(ours := allocate(4, 'zeros'))")
        ask(importer, f"(theirs := open_legacy({handle}))")
    else:
        ask(owner, f"send_descriptor({entry}, export(handles[ours := create(4, 'zeros')]))")
        ask(importer, f"(theirs := map_descriptor(receive_descriptor({exit_}), 4))")
HTTPServer(("127.0.0.1", port), Handler).serve_forever()
