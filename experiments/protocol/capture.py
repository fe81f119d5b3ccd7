"""Learn a driver's pipe protocol by listening to NVIDIA's own client, and check it against ours."""

import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ckptscope.checkpoint.driver import c_api, service, verdicts
from ckptscope.checkpoint.driver.devicemap import uuid_bytes
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.checkpoint.process import Process
from ckptscope.checkpoint.shim import channel, preload
from ckptscope.errors import Error
from ckptscope.experiments.measure.driving import Narrator, one_cycle
from ckptscope.experiments.measure.plan import CyclePlan
from ckptscope.experiments.measure.workload import Workload
from ckptscope.experiments.protocol import clients, findings, forgetting, toggle
from ckptscope.experiments.protocol.findings import Findings
from ckptscope.experiments.protocol.inference import infer
from ckptscope.experiments.protocol.steps import META_KEY, VERSION, Probe, Session, heard
from ckptscope.text import MIB
from ckptscope.tracer import recording, segments
from ckptscope.tracer.capture.reader import CaptureFile

WORKLOAD_BYTES = 64 * MIB
_TIMEOUTS_MS = (1234, 0x12345678)  # the second has a different value in every byte
_MADE_UP = [bytes(range(first, first + 16)).hex() for first in (0x10, 0x30, 0x50, 0x70)]


def _script(with_toggle: bool) -> Iterator[Probe]:
    """Every verb, each argument with at least two values, and the state asked in every state."""

    def step(verb: str, state: str, **changes: Any) -> Probe:
        plain = {"timeout_ms": 0, "pairs": [], "in_wrong_state": False, "start_ns": 0, "end_ns": 0}
        return cast(Probe, {"verb": verb, "state": state, **plain, **changes})

    same_gpus = [[uuid_bytes(gpu.uuid).hex()] * 2 for gpu in nvml.gpus() if gpu.uuid]
    yield step("state", "running")
    yield step("restore", "running", in_wrong_state=True)
    yield from (step("lock", "locked"), step("state", "locked"), step("unlock", "running"))
    for timeout_ms, pairs in zip(_TIMEOUTS_MS, ([], same_gpus), strict=True):
        yield step("lock", "locked", timeout_ms=timeout_ms)
        yield from (step("checkpoint", "checkpointed"), step("state", "checkpointed"))
        yield from (step("restore", "locked", pairs=pairs), step("unlock", "running"))
    if with_toggle:
        yield from (step("toggle", "checkpointed"), step("toggle", "running"))
    # One GPU can only be mapped onto itself, which hides the order of a pair. These are refused,
    # but only after they have crossed the pipe.
    for pairs in ([_MADE_UP[:2]], [_MADE_UP[:2], _MADE_UP[2:]]):
        yield step("restore", "running", pairs=pairs, in_wrong_state=True)


def _describe(pid: int, client: str) -> Session:
    thread = service.find_service_thread(pid)
    tid = thread.tid if thread else c_api.restore_thread(pid)
    if tid is None:
        raise Error("This driver has no service thread that we can find. Use `--backend api`.")
    fds = (thread.write_fd, thread.read_fd) if thread else ()
    return {
        "version": VERSION,
        "client": client,
        "build_id": verdicts.build_id(pid),
        "tid": tid,
        "thread_name": procfs.read(f"/proc/{pid}/task/{tid}/comm").strip(),
        "named_pipes": [procfs.descriptors(pid).get(fd, "") for fd in fds],
        "steps": [],
    }


def _probe_toggle(pid: int, session: Session, recorded: recording.Recording) -> int | None:
    if not (thread := service.find_service_thread(pid)):
        return None
    with tempfile.TemporaryDirectory(prefix="ckptscope-") as scratch:
        segments.merge(recorded.folders, so_far := Path(scratch, "so-far.ckpt"), {})
        steps = heard(CaptureFile(so_far), session)
    return toggle.probe(pid, thread, steps, infer(session, steps))


def _environment(settings: dict[str, str]) -> dict[str, str]:
    """Without the user's own settings for the shim, which would change what is measured."""
    inherited = {name for name in os.environ if name.startswith("CKPTSCOPE_")} - settings.keys()
    return {k: v for k, v in preload.environment(settings).items() if k not in inherited}


def _taken(step: Probe, client: clients.Client, pid: int) -> Probe:
    step["start_ns"] = time.monotonic_ns()
    succeeded = client(pid, step)
    step["end_ns"] = time.monotonic_ns()
    if succeeded != step["in_wrong_state"]:
        return step
    if step["pairs"] and not succeeded:  # NVML may list GPUs that the workload cannot see
        return _taken(step | {"pairs": []}, client, pid)
    raise Error(
        f"NVIDIA's own client {'allowed' if succeeded else 'failed in'} a {step['verb']} of the "
        "built-in workload, so there is nothing sound to learn from. Run `ckptscope doctor`."
    )


def capture(output: Path, utility: str | None, progress: Narrator) -> Findings:
    client = clients.through_utility(utility) if utility else clients.through_api
    with (
        recording.for_launch(output, []) as recorded,
        Workload(_environment(recorded.settings | {"CKPTSCOPE_FAST": "0"})) as workload,
    ):
        workload.resize(WORKLOAD_BYTES)
        session = _describe(workload.pid, "utility" if utility else "api")
        recorded.meta["about"] = "every checkpoint command, sent to the built-in workload"
        cast(dict[str, Any], recorded.meta)[META_KEY] = session
        progress(f"Listening to {utility or 'cuCheckpointProcess*'} drive a throwaway workload")
        for step in _script(with_toggle=bool(utility)):
            session["steps"].append(_taken(step, client, workload.pid))
        # A reply is recorded only after it was sent, so the last one may still be missing. The
        # service thread cannot answer another query until it has done that.
        client(workload.pid, session["steps"][0])
        if not utility:
            session["probed_toggle"] = _probe_toggle(workload.pid, session, recorded)
    return findings.findings(CaptureFile(output))


@dataclass
class FastCycle:
    verified: bool
    copied_bytes: int
    accelerated_bytes: int
    why_not: str | None


def fast_cycle(progress: Narrator) -> FastCycle:
    """Through our own pipe client, whatever verdict there was before."""
    progress("Running a fast cycle through the pipe, on another throwaway workload")
    with Workload(_environment({"CKPTSCOPE_FAST": "1"})) as workload:
        workload.resize(WORKLOAD_BYTES)
        workload.refill()
        one_cycle(Process(workload.pid, backend="pipe"), CyclePlan.lock_timeout_ms, progress)
        shim = channel.ask(workload.pid)
        outcomes = list(shim.outcomes.values()) if shim else []
        reasons = [outcome.why_not for outcome in outcomes] or ["the shim did not answer"]
        return FastCycle(
            verified=workload.wrong_words() == 0,
            copied_bytes=sum(outcome.copied_bytes for outcome in outcomes),
            accelerated_bytes=sum(outcome.accelerated_bytes for outcome in outcomes),
            why_not=next(filter(None, reasons), None),
        )


@dataclass
class Verdict:
    use_pipe: bool
    fast_cycle: FastCycle | None  # None: the protocol differs, so none was tried
    remembered_in: str | None  # None: libcuda has no build id


def judge(found: Findings, progress: Narrator) -> Verdict:
    cycle = fast_cycle(progress) if findings.speaks_our_protocol(found) else None
    use_pipe, build = bool(cycle and cycle.verified), found["build_id"]
    versions = found["driver"], found.get("libcuda")
    return Verdict(use_pipe, cycle, build and verdicts.remember(build, use_pipe, *versions))


@dataclass
class Forgotten:
    settings: list[str]  # that a new context gets, and a restored one does not
    preemptible: bool | None  # a restored context; None: it was not tried, or could not be told
    before: forgetting.Wait | None
    after: forgetting.Wait | None


def forgotten(settings: list[str], verdict: Verdict, progress: Narrator) -> Forgotten:
    if not verdict.use_pipe:
        return Forgotten(settings, None, None, None)
    before, after = forgetting.preemption(_environment({"CKPTSCOPE_FAST": "1"}), progress)
    return Forgotten(settings, after.was_preempted, before, after)
