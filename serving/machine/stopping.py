"""Ending a server, so that nothing of it is left on the GPUs, in the store or in the records."""

import signal
import subprocess
import time
from collections.abc import Callable
from contextlib import suppress

from ckptscope.checkpoint.errors import NotCuda
from ckptscope.checkpoint.host import killing
from ckptscope.errors import Error
from ckptscope.serving.machine import environment, ports, storage, swapping
from ckptscope.serving.machine.records import ServerRecord
from ckptscope.serving.machine.server import Server
from ckptscope.serving.scheduling.state import Outcome, Tier

_KILL_S = 60.0  # the kernel takes seconds to free a large process
_HURRIED_S = 3.0
_SUSPEND_S = 60.0


def _after(server: Server, seconds: float, hurried_s: float) -> Callable[[], bool]:
    """A test of whether that long has passed, or `hurried_s` if the gateway must end now."""
    began, hurrying = time.monotonic(), server.site.hurrying
    return lambda: (
        time.monotonic() - began >= min(seconds, hurried_s if hurrying.is_set() else seconds)
    )


def stop(server: Server) -> Outcome:
    """End it. One that is suspended is not asked first, as it could not touch CUDA."""
    if record := server.record:
        server.is_stopping = True
        with server.timing("stop"):
            members = server.family.members()
            if server.site.suspends_before_ending:
                _leave_the_gpu(server)
            grace_s = server.model.stop_timeout
            server.allow(grace_s + _KILL_S + _HURRIED_S)
            give_up = _after(server, grace_s, 0)
            is_asked = _run_stop_command(server, record)
            if not is_asked:
                is_asked = server.tier in (Tier.RUNNING, Tier.STOPPED)
                killing.send(members if is_asked else {}, signal.SIGTERM, signal.SIGCONT)
            if is_asked:
                killing.await_end(members, give_up)
            _kill(server, members)
    else:
        _forget(server)
    return Outcome(Tier.STOPPED)


def kill(server: Server) -> None:
    """End it at once. Any thread may do this, also while another is stuck in a move."""
    server.unwanted.set()
    if (record := server.record) and not server.is_stopping:
        _run_stop_command(server, record)
    _kill(server, {})


def _kill(server: Server, known: killing.Processes) -> None:
    give_up = _after(server, _KILL_S, _HURRIED_S)
    if left := killing.kill(lambda: known | server.family.members(), give_up):
        server.site.undying.update(left)
        server.site.notice(
            f"Process {min(left)} of {server.model.name} does not end, even by SIGKILL. It is "
            "stuck in the kernel, and keeps its GPU memory. Look in `dmesg`."
        )
    _forget(server)


def _leave_the_gpu(server: Server) -> None:
    """On some drivers, a restored process that ends on the GPU is reported to hang the host."""
    if not server.swaps or server.tier in (Tier.HOST, Tier.STORE):
        return
    server.allow(_SUSPEND_S if server.site.closing.is_set() else swapping.DISK_S)
    try:
        server.add_steps(swapping.job(server).suspend().steps)
    except NotCuda:
        pass
    except (Error, OSError) as error:
        server.site.notice(f"{server.model.name} has to end on the GPU. {error}")


def _run_stop_command(server: Server, record: ServerRecord) -> bool:
    """Return whether it worked. It runs even if the server has died: a container may be left."""
    if not record.stop_cmd:
        return False
    give_up = _after(server, max(server.model.stop_timeout, _HURRIED_S), _HURRIED_S)
    env = environment.inherited(server.model, server.site) | dict(server.model.env)
    quiet = subprocess.DEVNULL
    try:
        command = subprocess.Popen(
            record.stop_cmd,
            env=env,
            cwd=record.cwd,
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            start_new_session=True,
        )
    except OSError as error:
        problem = f"cannot run: {error.strerror}"
    else:
        while command.poll() is None and not give_up():
            time.sleep(0.01)
        if (status := command.poll()) == 0:
            return True
        command.kill()
        with suppress(subprocess.TimeoutExpired):
            command.wait(1)
        problem = "took too long" if status is None else f"ended with status {status}"
    if record.is_alive:
        server.site.notice(f"The `stop_cmd` of {record.model} {problem}, so it gets SIGTERM.")
    return False


def _forget(server: Server) -> None:
    site, record, log = server.site, server.record, server.log
    server.record = server.log = None
    if server.child:
        server.child.poll()
    if record:
        if (store := record.store or site.config.store) and record.pins:
            storage.collect(store, record.pins)
        site.records.remove(record)
        ports.release(record.port)
    if log:
        site.logs.release(log)
    site.servers.pop(server, None)
    server.tier, server.is_stopping = Tier.STOPPED, False
