"""The C API has no toggle. So look for its opcode by trying, on a throwaway process."""

import os
import select
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ckptscope.checkpoint.driver.service import ServiceThread
from ckptscope.experiments.protocol.inference import Facts
from ckptscope.experiments.protocol.steps import Heard

_OPCODES = range(1, 33)
_PATIENCE_S = 30.0


class _Echo:
    """Connects by repeating the messages that NVIDIA's client sent."""

    def __init__(self, pid: int, thread: ServiceThread, query: Heard, stack: ExitStack) -> None:
        self._pid, self._stack = pid, stack
        connect, *greetings, _ = query.exchanges
        self._open(thread.write_fd, thread.read_fd)
        read_fd, write_fd = struct.unpack("<II", self.ask(connect.message))
        self._open(write_fd, read_fd)
        for greeting in greetings:
            self.ask(greeting.message)

    def _open(self, write_fd: int, read_fd: int) -> None:
        self._fds = []
        for fd, mode in ((write_fd, os.O_WRONLY), (read_fd, os.O_RDONLY)):
            if not os.readlink(path := f"/proc/{self._pid}/fd/{fd}").startswith("pipe:"):
                raise OSError(path)
            self._fds.append(os.open(path, mode | os.O_NONBLOCK))
            self._stack.callback(os.close, self._fds[-1])

    def ask(self, message: bytes) -> bytes:
        os.write(self._fds[0], message)
        select.select(self._fds[1:], [], [], _PATIENCE_S)
        return os.read(self._fds[1], 4096)


def probe(pid: int, thread: ServiceThread, steps: Sequence[Heard], facts: Facts) -> int | None:
    """The first unused opcode that takes a running process to checkpointed, and then back."""
    at = facts["opcode.offset"]
    queries = {h.step["state"]: h for h in steps if h.step["verb"] == "state"}
    if not isinstance(at, int) or not {"running", "checkpointed"} <= queries.keys():
        return None
    query = queries["running"].command.message
    used = [facts[f"opcode.{kind}"] for kind in ("handshake", "get_state", "action")]
    with suppress(OSError, ValueError, struct.error), ExitStack() as stack:
        pipe = _Echo(pid, thread, queries["running"], stack)

        def leads_to(opcode: int, state: str) -> bool:
            pipe.ask(query[:at] + struct.pack("<I", opcode) + query[at + 4 :])
            return pipe.ask(query) == queries[state].command.reply

        for opcode in _OPCODES:
            if opcode not in (*used, facts["connect.word"]) and leads_to(opcode, "checkpointed"):
                return opcode if leads_to(opcode, "running") else None
    return None
