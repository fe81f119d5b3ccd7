"""Clients that start in a millisecond, and can be killed at a chosen instant.

Run as a program, this imports the command line once and then forks for each request.
"""

import ast
import json
import os
import signal
import stat
import sys
import time
from typing import NamedTuple


class Done(NamedTuple):
    status: int  # minus the signal, if one killed it
    out: str
    began_ns: int
    ended_ns: int

    @property
    def was_killed(self):
        return self.status == -signal.SIGKILL

    @property
    def json(self):
        return json.loads(self.out)


class Clients:
    """Runs one client at a time. `setup` is Python that each has run beforehand."""

    def __init__(self, world, setup=""):
        self._server = world.popen([sys.executable, __file__, setup])

    def run(self, *arguments, code=None, at_message=None, after_s=None):
        """Run a command, or else `code`. Kill its process group at that pipe message or time."""
        request = [*map(str, arguments)], code, at_message, after_s
        print(repr(request), file=self._server.stdin, flush=True)
        return Done(*ast.literal_eval(self._server.stdout.readline()))


def _die_at(message):
    """Each read or write of a pipe counts twice: just before it, and just after."""
    left = [message]

    def tick(fd):
        if stat.S_ISFIFO(os.fstat(fd).st_mode):
            left[0] -= 1
            if left[0] < 0:
                os.killpg(0, signal.SIGKILL)

    def counted(function):
        def call(fd, argument):
            tick(fd)
            result = function(fd, argument)
            tick(fd)
            return result

        return call

    os.read, os.write = counted(os.read), counted(os.write)


def _be_client(arguments, code, at_message, output):
    import ckptscope
    from ckptscope.cli._main import main

    os.setpgid(0, 0)
    os.dup2(output, 1)
    os.dup2(os.open(os.devnull, os.O_RDWR), 0)
    os.dup2(0, 2)
    if at_message is not None:
        _die_at(at_message)
    try:
        os._exit(exec(code, {"ckptscope": ckptscope}) or 0 if code else main(arguments))
    except ckptscope.Error:
        os._exit(1)
    except BaseException:
        import traceback

        os.write(1, traceback.format_exc().encode())
        os._exit(99)


def _serve(setup):
    from importlib import import_module

    commands = ("suspend", "resume", "toggle", "state", "lock", "unlock")
    parts = ("admission.gpuroom", "admission.hostroom", "admission.preconditions", "process")
    for name in (*parts, "transition.failures"):
        import_module(f"ckptscope.checkpoint.{name}")
    for name in ("_main", *(f"commands.{command}" for command in commands)):
        import_module(f"ckptscope.cli.{name}")
    exec(setup)
    for line in sys.stdin:
        arguments, code, at_message, after_s = ast.literal_eval(line)
        output, began = os.memfd_create("output"), time.monotonic_ns()
        if not (pid := os.fork()):
            _be_client(arguments, code, at_message, output)
        if after_s is not None:
            deadline = time.monotonic() + after_s
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while time.monotonic() < deadline and not os.waitid(os.P_PID, pid, flags):
                time.sleep(0.001)
            os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        said = os.pread(output, 1 << 20, 0).decode()
        os.close(output)
        print((status, said, began, time.monotonic_ns()), flush=True)


if __name__ == "__main__":
    del sys.path[0]  # its neighbours would hide modules of the standard library
    _serve(sys.argv[1])
