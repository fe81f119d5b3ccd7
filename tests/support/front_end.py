"""A server shaped like vLLM and SGLang: a front end on uvloop that starts CUDA and never makes a
context, and a worker that holds the memory and copies without a pause.

Usage: front_end.py PORT
"""

import asyncio
import ctypes
import subprocess
import sys
from pathlib import Path

import uvloop

command = [sys.executable, Path(__file__).with_name("allocator.py")]
worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def ask(code):
    print(code, file=worker.stdin, flush=True)
    return worker.stdout.readline().strip()


async def answer(reader, writer):
    await reader.readuntil(b"\r\n\r\n")
    writer.write(f"HTTP/1.0 200 OK\r\n\r\n{ask('check(), copiers.failures')}".encode())
    writer.close()


async def serve():
    server = await asyncio.start_server(answer, "127.0.0.1", int(sys.argv[1]))
    await server.serve_forever()


worker.stdout.readline()
ask("allocate(8), (copiers := Copiers())")
assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
uvloop.run(serve())
