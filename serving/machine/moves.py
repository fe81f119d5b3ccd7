"""Carrying out one move on a server, and dealing with its failure. All of it blocks."""

from contextlib import suppress

from ckptscope.checkpoint.errors import NotCuda
from ckptscope.errors import Error
from ckptscope.serving.machine import rehearsal, stopping, swapping
from ckptscope.serving.machine.server import Server
from ckptscope.serving.scheduling.state import Move, Outcome, Tier


def allowance(move: Move) -> float:
    """Return the seconds that the move has, unless its parts ask for their own."""
    seconds = move.instance.model.start_timeout
    return max(seconds, swapping.DISK_S) if Tier.STORE in (move.source, move.target) else seconds


def carry_out(server: Server, move: Move) -> Outcome:
    """Make the move, and return where the server is afterwards, also if that failed."""
    with server.driving:
        server.steps, server.moved = {}, {}
        try:
            outcome = _make(server, move)
        except (Error, OSError) as error:
            outcome = _recover(server, move, error)
        if server.unwanted.is_set() and server.record:  # it was given up on meanwhile
            outcome = stopping.stop(server)
        server.tier = outcome.tier
        return outcome


def adopt(server: Server, is_of_use: bool) -> Outcome:
    """Find out where a server is that an earlier gateway left. Stop it if it is of no use."""
    record = server.record
    assert record
    if not (record.ready and record.is_alive):
        return stopping.stop(server)
    server.find_detached()
    try:
        # This waits for whatever the earlier gateway had begun, and for its undoing.
        outcome = swapping.settle(server) if is_of_use else _glance(server)
    except NotCuda:
        outcome = Outcome(Tier.RUNNING, size=record.size or 0, must_stop=bool(record.size))
    except (Error, OSError):
        server.tier = Tier.PARKED  # at best it is locked, and could not tidy up
        return stopping.stop(server)
    server.tier = outcome.tier
    if outcome.tier < Tier.RUNNING:
        server.suspended = {*server.cuda_pids}
    if not is_of_use:
        return stopping.stop(server)
    must_stop = outcome.must_stop or not server.swaps
    return outcome._replace(size=outcome.size or record.size, must_stop=must_stop)


def _glance(server: Server) -> Outcome:
    return swapping.measure(server, swapping.job(server))


def _make(server: Server, move: Move) -> Outcome:
    if move.target == Tier.STOPPED:
        return stopping.stop(server)
    if move.source == Tier.STOPPED:
        return rehearsal.start(server, [server.site.gpus[gpu].uuid for gpu in move.gpus])
    if move.is_chore:
        return swapping.keep_copy(server, move.keep_copy)
    if move.target == Tier.RUNNING:
        return swapping.resume(server, move.overlaps)
    try:
        is_in_part = move.holds is not None and move.holds > move.instance.context
        holds = move.holds if is_in_part else None
        return swapping.suspend(server, move.target, holds, move.is_awaited)
    except NotCuda:
        if server.tier < Tier.RUNNING:
            raise
        return stopping.stop(server)  # known only now, since some first use CUDA for a request


def _recover(server: Server, move: Move, error: Exception) -> Outcome:
    """Find out where a failed move left the server, and end it if it cannot be relied on."""
    code = error.code if isinstance(error, Error) else None
    outcome = Outcome(Tier.STOPPED)
    if move.source != Tier.STOPPED and (move.target <= move.source or code in swapping.PASSING):
        with suppress(Error, OSError):
            outcome = _glance(server)
    if outcome.tier == Tier.STOPPED:
        if move.source != Tier.STOPPED:
            server.tier = min(server.tier, Tier.PARKED)  # it is locked, and could not tidy up
        stopping.stop(server)
    verb = "start" if move.source == Tier.STOPPED else "move"
    return outcome._replace(error=f"Cannot {verb} {move.model}: {error}", no_room=code == "no_room")
