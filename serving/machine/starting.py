"""Starting a server, afresh or from its snapshot, and finding out what it takes of the GPUs."""

import dataclasses
import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import BinaryIO

from ckptscope.checkpoint.errors import NoRoom, NotCuda
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.checkpoint.shim import preload
from ckptscope.errors import Error
from ckptscope.serving.config import PID, PORT
from ckptscope.serving.machine import (
    environment,
    gpus,
    logs,
    ports,
    process,
    snapshots,
    stopping,
    swapping,
)
from ckptscope.serving.machine.records import ServerRecord, boot
from ckptscope.serving.machine.server import PROBE_S, Server
from ckptscope.serving.scheduling.state import Outcome, Tier
from ckptscope.text import printable

_POLL_S = 0.05
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|\bOOM\b|free memory|failed to alloc", re.I)


def start(
    server: Server, uuids: list[str], try_out: Callable[[Server], None] | None = None
) -> Outcome:
    """Start it on those GPUs, or go on with a start that another gateway began.

    `try_out` gets it once it answers, before it is saved or recorded as ready.
    """
    model, site = server.model, server.site
    before = nvml.gpus()
    store = site.config.store if server.swaps else None
    saved = snapshots.Saved(store, server) if store and model.snapshot else None
    if server.record:
        before, saved = [], None
    else:
        _launch(server, saved, uuids)
    if saved and not server.child and not _replica_works(server, saved):
        _launch(server, saved, uuids)
    if server.child or not saved:
        with server.timing("load"):
            _await_ready(server)
    assert server.record
    site.records.remove_key_file(server.record.port)  # or a snapshot would count it as an input
    server.tier = Tier.RUNNING
    server.allow(model.start_timeout + PROBE_S)
    server.find_detached()
    outcome = _measure(server, uuids, before)
    outcome = outcome._replace(must_stop=outcome.must_stop or not server.swaps)
    server.parks = model.can_park and not outcome.estimated
    if try_out and not outcome.must_stop:
        try_out(server)
        outcome = outcome._replace(host=_measure(server, uuids, before).host)
    if saved and server.child:
        _save(server, saved)
    server.note(server.record._replace(ready=True, size=outcome.size))
    return outcome


def _note(
    server: Server, pid: int, port: int, uuids: list[str], key: str | None, mark: str | None = None
) -> None:
    model = server.model
    record = ServerRecord(
        model.name, model.fingerprint, pid, procfs.start_time(pid) or 0, boot(), port, uuids
    )
    stop_cmd = [word.replace(PORT, str(port)).replace(PID, str(pid)) for word in model.stop_cmd]
    record = record._replace(stop_cmd=stop_cmd, stop_timeout=model.stop_timeout, cwd=model.cwd)
    server.note(record._replace(log=str(server.log), key=key, mark=mark, swaps=server.swaps))


def _open_log(server: Server) -> BinaryIO:
    assert server.log
    try:
        return logs.open_for_server(server.log)
    except OSError as error:
        server.site.notice(
            f"{server.model.name} runs without a log. Cannot write {server.log}: {error.strerror}."
        )
        return open(os.devnull, "wb")


def _launch(server: Server, saved: snapshots.Saved | None, uuids: list[str]) -> None:
    model, site = server.model, server.site
    server.log = site.logs.take(model.file_name)
    with suppress(OSError):
        server.log_start = server.log.stat().st_size
    port = ports.take()
    try:
        plain = dataclasses.replace(model, swap="restart", snapshot=False)
        how = environment.launch(model if server.swaps else plain, site, port, uuids)
        if saved and _restore(server, saved, port, uuids, how.env):
            return
        server.allow(model.start_timeout + PROBE_S)
        if not os.path.isdir(model.cwd):
            raise Error(f"Its `cwd`, {printable(model.cwd)}, is not a folder. Correct that.")
        preload.check_program(how.words, how.env.get("PATH"), model.cwd)

        def note(pid: int) -> None:
            _note(server, pid, port, uuids, how.key, how.mark)

        with _open_log(server) as output:
            env = saved.watch(how.env) if saved else how.env
            server.child = process.spawn(how.words, env, model.cwd, output, note)
    finally:
        if not server.record:
            site.records.remove_key_file(port)
            ports.release(port)


def _is_final(server: Server, error: Exception) -> bool:
    """Return whether a fresh start would be of no more use than the snapshot was."""
    return isinstance(error, NoRoom) or server.unwanted.is_set() or server.site.closing.is_set()


def _restore(
    server: Server, saved: snapshots.Saved, port: int, uuids: list[str], env: dict[str, str]
) -> bool:
    server.allow(max(server.model.start_timeout, swapping.DISK_S))
    try:
        with nvml.kept_open():
            pid = saved.start(port, uuids, env)
    except (Error, OSError) as error:
        if _is_final(server, error):
            raise
        server.site.notice(f"{server.model.name} starts afresh, not from its snapshot. {error}")
        return False
    if pid is None:
        return False
    key = procfs.variable(pid, environment.SERVER_KEY) or server.model.api_key or None
    _note(server, pid, port, uuids, key)
    return True


def _replica_works(server: Server, saved: snapshots.Saved) -> bool:
    """If it does not, it is stopped and its snapshot is given up."""
    try:
        with server.timing("load"):
            _await_ready(server)
        saved.confirm()
    except Error as error:
        if _is_final(server, error):
            raise
        stopping.stop(server)
        saved.give_up(str(error))
        return False
    return True


def _save(server: Server, saved: snapshots.Saved) -> None:
    server.allow(max(server.model.start_timeout, swapping.DISK_S))
    try:
        with server.timing("save"):
            saved.save()
    except (Error, OSError) as error:
        server.site.notice(f"{server.model.name} runs without a snapshot. {error}")


def _await_ready(server: Server) -> None:
    model, site, began = server.model, server.site, time.monotonic()
    while True:
        server.allow(model.start_timeout + 4 * PROBE_S)  # the start's own limit is kept below
        is_ready = not site.is_paused and server.answers(min(PROBE_S, model.start_timeout))
        server.is_paused = False  # before the look at the site, which sets its flag before it looks
        if site.is_paused:
            server.is_paused = True
            time.sleep(_POLL_S)
            continue
        if is_ready:
            return
        if death := server.death():
            lacks_room = _OUT_OF_MEMORY.search("\n".join(server.last_lines[-12:]))
            raise (NoRoom if lacks_room else Error)(death)
        if time.monotonic() - began > model.start_timeout:
            raise Error(
                f"{model.ready or 'Its port'} did not give 200 within {model.start_timeout:g} s. "
                f"Check `ready`, or raise `start_timeout`.{server.last_words()}"
            )
        if server.unwanted.wait(_POLL_S) or site.closing.is_set():
            raise Error("It is no longer wanted.")


def _measure(server: Server, uuids: Sequence[str], before: Sequence[nvml.Gpu]) -> Outcome:
    try:
        outcome = swapping.measure(server, swapping.job(server))
    except NotCuda:
        return _measure_from_outside(server, uuids, before)
    if outcome.size is None and uuids:
        # Its context's size will be unknown too, so that must not stay behind.
        return outcome._replace(size=_fall(before, nvml.gpus(), uuids) or None, estimated=True)
    return outcome


def _fall(before: Sequence[nvml.Gpu], after: Sequence[nvml.Gpu], uuids: Sequence[str]) -> int:
    free = {gpu.uuid: gpu.free_bytes or 0 for gpu in after}
    falls = ((gpu.free_bytes or 0) - free.get(gpu.uuid, 0) for gpu in before if gpu.uuid in uuids)
    return max(0, *falls, 0)


def _measure_from_outside(
    server: Server, uuids: Sequence[str], before: Sequence[nvml.Gpu]
) -> Outcome:
    """A container's client has no CUDA process in its tree. Its engine is whatever came to its GPUs
    during the start and is no other server's."""
    assert server.record
    after = [gpu for gpu in nvml.gpus() if gpu.uuid in uuids]
    known = {pid for gpu in before for pid in gpu.used_by}
    owners = gpus.owners(list(server.site.servers), after)
    listed = [pid for gpu in after for pid in gpu.used_by]
    new = [pid for pid in listed if pid not in known and owners.get(pid, server) is server]
    if before and new:
        server.note(server.record._replace(outside=new))
        return Outcome(Tier.RUNNING, size=gpus.used_by([server], after)[server], must_stop=True)
    if not listed and (fall := _fall(before, after, uuids)) > gpus.NOISE:
        return Outcome(Tier.RUNNING, size=fall, estimated=True, must_stop=True)
    return Outcome(Tier.RUNNING, size=0)
