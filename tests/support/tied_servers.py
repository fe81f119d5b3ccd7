"""Small servers, each tied to its machine in one way. Arguments: KIND PORT [MORE...]

A kind sets itself up and returns the function that answers requests, which gets their path.
"""

import ctypes
import fcntl
import http.server
import json
import mmap
import os
import random
import socket
import subprocess
import sys
import threading
import zlib
from contextlib import suppress
from pathlib import Path

kind, port, *arguments = sys.argv[1:]
if "--config" in arguments:  # when it plays an engine, and is given its key
    Path(arguments.pop()).read_text()
    arguments.remove("--config")


def use_gpu():
    """Put data on the GPU, and return a function that says whether it is still there."""
    cuda, context, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    data = random.randbytes(2 << 20)
    length = ctypes.c_size_t(len(data))
    assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    assert not cuda.cuCtxSetCurrent(context)
    assert not cuda.cuMemAlloc_v2(ctypes.byref(pointer), length)
    assert not cuda.cuMemcpyHtoD_v2(pointer, data, length)

    def check():
        copy = ctypes.create_string_buffer(len(data))
        cuda.cuCtxSetCurrent(context)
        cuda.cuMemcpyDtoH_v2(copy, pointer, length)
        return "intact" if copy.raw == data else "damaged"

    return check


def listen_everywhere():
    """As PyTorch's store does, so that an IPv6 socket accepts an IPv4 one."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("::", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", 0))


def worker_over_tcp():
    store = listen_everywhere()
    if not os.fork():
        line, check = socket.create_connection(("127.0.0.1", store.getsockname()[1])), use_gpu()
        while line.recv(1):
            line.sendall(check().encode())
        os._exit(0)
    line = store.accept()[0]

    def answer(_):
        line.sendall(b"?")
        return line.recv(99).decode()

    answer("")
    return answer


def full_queues(outside_port):
    """Both directions of a connection hold all that they can, and one more leads outside."""
    use_gpu()
    with listen_everywhere() as listener:
        ends = [socket.create_connection(("127.0.0.1", listener.getsockname()[1]))]
        ends.append(listener.accept()[0])
    outside, sent = socket.create_connection(("127.0.0.1", int(outside_port))), []
    for end in ends:
        data = bytearray()
        with suppress(BlockingIOError):
            while piece := random.randbytes(1 << 16):
                data += piece[: end.send(piece, socket.MSG_DONTWAIT)]
        sent.append((len(data), zlib.crc32(data)))

    def answer(_):
        whole = []
        for reader, writer, (length, crc) in zip(ends[::-1], ends, sent, strict=True):
            whole.append(zlib.crc32(reader.recv(length, socket.MSG_WAITALL)) == crc)
            writer.sendall(b"more")
            whole.append(reader.recv(4) == b"more")
        try:
            heard = outside.recv(9, socket.MSG_DONTWAIT)
        except OSError as error:
            heard = type(error).__name__
        return f"{all(whole)}, outside: {heard}"

    return answer


def dialling(where):
    """A worker dials the front end anew for each answer, as ZeroMQ does after a lost connection."""
    if where == "port":
        listener = listen_everywhere()
        family, address = socket.AF_INET, ("127.0.0.1", listener.getsockname()[1])
    else:
        family, address = socket.AF_UNIX, where.replace("@", "\0")
        listener = socket.create_server(address, family=family)
    listener.settimeout(5)
    ours, theirs = socket.socketpair()
    if not os.fork():
        use_gpu()
        while True:
            theirs.sendall(b"ready")
            theirs.recv(1)
            with socket.socket(family) as line:
                line.connect(address)
                line.sendall(who().encode())
    ours.recv(5)

    def answer(path):
        if path == "/unlink":
            with suppress(OSError):
                os.unlink(address)
        elif path != "/":  # somebody outside
            with socket.create_connection(("127.0.0.1", int(path[1:]))) as line:
                return line.sendall(b"hello")
        ours.sendall(b"?")
        with listener.accept()[0] as line:
            ours.recv(5)
            return f"{who()} heard {line.recv(99).decode()}"

    return answer


def who():
    mark = Path("/dev/shm/ckptscope-replica")
    return mark.read_text().strip() if mark.exists() else "original"


def counting(how, path):
    """Counts its requests in a file that it holds in that way, and reads the count back by name."""
    use_gpu()
    Path(path).write_bytes(b"0")
    file = open(path, "r+b", buffering=0)  # noqa: SIM115
    if how == "locked":
        fcntl.flock(file, fcntl.LOCK_EX)
    if how == "mapped":
        file, held = mmap.mmap(file.fileno(), 1), file
        held.close()

    def answer(_):
        count = int(Path(path).read_bytes()) + 1
        file.seek(0)
        file.write(b"%d" % count)
        return Path(path).read_text()

    return answer


def semaphore(name):
    use_gpu()
    libc = ctypes.CDLL(None)
    libc.sem_open.restype = ctypes.c_void_p
    first = ctypes.c_void_p(libc.sem_open(name.encode(), os.O_CREAT, 0o600, 0))

    def answer(_):
        libc.sem_post(first)
        return Path(f"/dev/shm/sem.{name}").read_bytes()[0]

    return answer


def locking_a_folder(path):
    fcntl.flock(os.open(path, os.O_RDONLY), fcntl.LOCK_EX)
    check = use_gpu()
    return lambda _: check()


def under_a_lost_name(path):
    """CRIU can dump this, and cannot restore it."""
    os.open(path, os.O_RDONLY | os.O_CREAT)
    os.link(path, f"{path}.other")
    os.unlink(path)
    check = use_gpu()
    return lambda _: check()


def loading(weights):
    """Reads and closes its weights, imports its code, and leaves a file of its own behind."""
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode = False
    import engine

    use_gpu()
    Path("made.tmp").write_text(str(os.getpid()))
    Path("made.tmp").rename("made").read_text()
    text = Path(weights).read_text()
    return lambda _: f"{text} {engine.VERSION} {os.environ.get('FLAVOUR')}"


def broken_as_a_replica():
    use_gpu()
    return lambda _: "fine" if who() == "original" else os._exit(3)


def telling(name):
    use_gpu()
    return lambda _: f"{who()} {os.environ.get(name)}"


def large(mib="48", threads="3"):
    """Two processes with memory in the shapes that an engine's has, some of it in common."""

    def fill():
        blocks = [random.randbytes(1 << 20) * (int(mib) // 2)]
        blocks += [bytearray(random.randbytes(1000)) for _ in range(int(mib) << 8)]  # the heap
        blocks += [holes := mmap.mmap(-1, int(mib) << 20, mmap.MAP_PRIVATE)]
        for at in range(0, len(holes), 1 << 20):
            length = random.choice([4096, 200_000, 900_000])
            holes[at : at + length] = blocks[0][:length]
        for _ in range(int(threads)):
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        blocks, right = [shared, *blocks], [*map(zlib.crc32, [shared, *blocks])]
        return lambda: [*map(zlib.crc32, blocks)] == right

    shared, (ours, theirs) = mmap.mmap(-1, 40 << 20, mmap.MAP_PRIVATE), socket.socketpair()
    shared.madvise(mmap.MADV_RANDOM)  # so that no later area merges with it
    shared.write(random.randbytes(1 << 20) * 40)
    if not os.fork():
        check, is_whole = use_gpu(), fill()
        while theirs.recv(1):
            theirs.sendall(f"{check()} {is_whole()}".encode())
        os._exit(0)
    is_whole = fill()

    def answer(_):
        ours.sendall(b"?")
        return f"{ours.recv(99).decode()} {is_whole()}"

    answer("")
    return answer


def compiling(folder):
    """Loads a library from its cache, which it first puts there if need be."""
    library = Path(folder, "kernel.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        compiler = ["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"]
        subprocess.run(compiler, input=b"int kernel(void) { return 42; }", check=True)
    kernel, check = ctypes.CDLL(str(library)).kernel, use_gpu()
    library.read_bytes()
    return lambda _: f"{check()} {kernel()}"


def making(what, folder):
    """Holds something in a folder that it has made, and that another machine would lack."""
    path, check = Path(folder, "inner", "it"), use_gpu()
    path.parent.mkdir(parents=True)
    if what == "a socket":
        (held := socket.socket(socket.AF_UNIX)).bind(str(path))
        held.listen()
    elif what == "its working folder":
        held = os.chdir(path.parent)
    else:
        held = path.open("a" if what == "a log" else "w+")
    if what == "a deleted file":
        path.unlink()
    return lambda _, held=held: check()


def completing(how="alike"):
    """Speaks enough of OpenAI's API. Its replicas' tokens are `alike`, or not."""
    use_gpu()

    def answer(path):
        text = "a" if how == "alike" or who() == "original" else "b"
        models, choices = {"data": [{"id": "m"}]}, {"choices": [{"text": text}]}
        return json.dumps(models if path == "/v1/models" else choices)

    return answer


def on_uvloop():
    import asyncio

    import uvloop

    loop, check = uvloop.new_event_loop(), use_gpu()
    return lambda _: loop.run_until_complete(asyncio.sleep(0.001, check()))


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b"up" if self.path == "/health" else str(answer(self.path)).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *_):
        pass


answer = globals()[kind](*arguments)
http.server.HTTPServer(("127.0.0.1", int(port)), Handler).serve_forever()
