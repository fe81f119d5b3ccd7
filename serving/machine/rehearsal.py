"""A model on several GPUs must get through a swap before it takes its first request.

Its processes share GPU memory, in ways that depend on the hardware. If it does not start with the
shim, or does not answer as before, it is started again as if it had `swap: restart`.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckptscope.checkpoint.errors import Busy, NoRoom, NotCuda, TimedOut
from ckptscope.checkpoint.host import killing
from ckptscope.errors import Error
from ckptscope.serving.machine import questions, starting, stopping, swapping
from ckptscope.serving.machine.questions import Question
from ckptscope.serving.machine.server import PROBE_S, Server
from ckptscope.serving.scheduling.state import Outcome, Tier


def start(server: Server, uuids: list[str]) -> Outcome:
    """Start it on those GPUs, with a rehearsal if it is due for one."""
    model, site = server.model, server.site
    trial = model.fingerprint, tuple(uuids)
    if not server.record:
        server.swaps &= site.rehearsed.get(trial, True)
    if len(uuids) < 2 or not server.swaps or trial in site.rehearsed:
        return starting.start(server, uuids)
    try:
        outcome = starting.start(server, uuids, _rehearse)
    except (Error, OSError) as error:
        if server.unwanted.is_set() or site.closing.is_set():
            raise
        problem = error
    else:
        site.rehearsed[trial] = True
        return outcome
    what = "failed the rehearsal of a swap" if server.tier else "did not start with the shim"
    server.tier = min(server.tier, Tier.PARKED)  # it may be locked, and could not tidy up
    stopping.stop(server)
    server.swaps, server.child, server.detached = False, None, {}
    outcome = starting.start(server, uuids)  # if this fails too, the shim was not to blame
    if not (isinstance(problem, (NoRoom, Busy)) and "rehearsal" in server.steps):
        site.rehearsed[trial] = False
    site.notice(f"{model.name} {what}, so it runs with `swap: restart`. {problem}")
    return outcome


def _rehearse(server: Server) -> None:
    steps = dict(server.steps)
    with server.timing("rehearsal"), _deadline(server):
        question = questions.find(server)
        # The first answer fills caches, so it may differ from the later ones.
        before = {question.answer_of(server) for _ in range(2)} if question else set()
        with suppress(NotCuda):  # as in a container, which is only ever restarted
            for tier in (Tier.PARKED, Tier.HOST) if server.parks else (Tier.HOST,):
                server.tier = swapping.suspend(server, tier).tier
                server.tier = swapping.resume(server).tier
                _check(server, question, before)
        server.steps = steps


def _check(server: Server, question: Question | None, before: set[str | None]) -> None:
    answer = question.answer_of(server) if question else ""
    if answer is None or not server.answers(6 * PROBE_S):
        raise Error(f"It no longer answered afterwards.{server.last_words()}")
    if len(before) == 1 and before != {answer}:
        raise Error("It gave another answer afterwards.")


@contextmanager
def _deadline(server: Server) -> Iterator[None]:
    """Kill the server if the block takes too long. That ends whatever waits for it."""
    seconds, family = min(server.model.start_timeout, questions.LONGEST_S), server.family
    is_late = threading.Event()

    def give_up() -> None:
        is_late.set()
        killing.send(family.members(), signal.SIGKILL)

    server.allow(seconds + swapping.DISK_S)
    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if is_late.is_set():
            raise TimedOut(f"It did not finish within {seconds:g} s.")
