"""What the shim in a process would do for it: the accelerator, the guard and the direct path."""

from collections.abc import Iterator

from ckptscope.checkpoint.doctor.examined import Examined
from ckptscope.checkpoint.doctor.finding import Finding, ok, unknown, warning
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.shim.status import DirectStatus, ShimStatus
from ckptscope.text import duration, printable, size

_AT_RISK = "a restore without room by NVIDIA's utility, the C API or CRIU ruins the process"
_USE_OURS = "Restore it with `ckptscope resume`, which makes its own check."


def _accelerator(shim: ShimStatus) -> Finding:
    if shim.invalid_setting or not shim.fast:
        setting = printable(shim.invalid_setting or "CKPTSCOPE_FAST")
        return warning("accelerator", "It is loaded but off.", f"Correct {setting}.")
    return ok("accelerator", "It is loaded and on.")


def _guard(shim: ShimStatus, state: State) -> Finding:
    guard = shim.guard
    if not guard.on:
        return warning("guard", f"It is off, so {_AT_RISK}.", "Unset CKPTSCOPE_GUARD.")
    if state == State.CHECKPOINTED:
        works = bool(guard.needs) or guard.empty
    elif state == State.RUNNING:
        works = len(guard.survey) == 1 or any(use.held_bytes for use in guard.survey.values())
    else:
        return ok("guard", "It is on.")
    if not works:
        why = printable(guard.why_not or "it cannot tell which GPU the process needs")
        return warning("guard", f"It stands aside ({why}), so {_AT_RISK}.", _USE_OURS)
    refused = f" It has refused {guard.refusals} so far." if guard.refusals else ""
    return ok("guard", f"A restore that cannot fit is turned back, whoever asks for it.{refused}")


def _direct(direct: DirectStatus) -> Iterator[Finding]:
    if direct.why_not and direct.enabled:
        yield warning(
            "direct",
            f"It was asked for and cannot work: {printable(direct.why_not)}.",
            "Cycles take the staging path meanwhile, which is slower but loses nothing.",
        )
    elif direct.enabled:
        away = sum(direct.away.values())
        sentences = [f"It manages {size(direct.tracked_bytes)} of GPU memory."]
        if away:
            sentences.append(f"{size(away)} is away, in {size(direct.host_bytes)} of host memory.")
        sentences += [
            f"Its last {phase} took {duration(outcome.duration_ns)}."
            for phase, outcome in direct.outcomes.items()
            if not outcome.why_not
        ]
        yield ok("direct", " ".join(sentences))
        for phase, outcome in direct.outcomes.items():
            if outcome.why_not and (outcome.total_bytes or direct.tracked_bytes):
                detail = f"In the last {phase}: {printable(outcome.why_not)}."
                yield warning("direct", detail, "`ckptscope status` has the figures.")
    else:
        yield ok("direct", "It is off. It is chosen at the start, by `ckptscope run --direct`.")
    if direct.refused_call:
        yield warning(
            "direct",
            f"The program's call of {printable(direct.refused_call)} failed because of it.",
            "Start the program without the direct path.",
        )


def examine(member: Examined) -> Iterator[Finding]:
    client, state, shim = member
    if client.backend == "api":
        detail = "The shim cannot be asked without the pipe."
        yield unknown("accelerator", detail, "Run `ckptscope protocol check`.")
    elif not shim:
        remedy = f"Start it with `ckptscope run`, or use `ckptscope boost --pid {client.pid}`."
        yield warning("accelerator", "It is not loaded.", remedy)
        yield warning("guard", f"Without the shim, {_AT_RISK}.", remedy)
    else:
        yield _accelerator(shim)
        yield _guard(shim, state)
        yield from _direct(shim.direct)
