"""Recorded cycles of the built-in workload, a program that we start, or a running process."""

from collections.abc import Sequence
from pathlib import Path

from ckptscope.checkpoint.driver.results import not_running
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host.child import describe_end
from ckptscope.checkpoint.process import Process
from ckptscope.checkpoint.shim import preload
from ckptscope.checkpoint.shim.loans import Loans
from ckptscope.errors import Error
from ckptscope.experiments.measure.plan import CyclePlan, Narrator, run_plan
from ckptscope.experiments.measure.program import Program, Readiness
from ckptscope.experiments.measure.workload import Data, Workload, measure_ceilings
from ckptscope.tracer import recording
from ckptscope.tracer.capture.meta import Meta


def ceilings_if_possible(narrate: Narrator) -> Meta:
    """Return the link's rates as part of a capture's description, or nothing."""
    narrate("Measuring the link")
    try:
        return {"ceilings": measure_ceilings()}
    except Error as error:  # a full GPU is no reason not to cycle what fills it
        narrate(f"The link was not measured: {error}")
        return {}


def _environment(recorded: recording.Recording, plan: CyclePlan) -> dict[str, str]:
    direct = {"CKPTSCOPE_DIRECT": "1"} if plan.is_direct else {}
    return preload.environment(recorded.settings | direct)


def of_workload(
    length: int, plan: CyclePlan, output: Path, narrate: Narrator, data: Data | None = None
) -> None:
    """Cycle the built-in workload with `length` bytes of data, and check all of it each time."""
    with recording.for_launch(output, []) as recorded:
        recorded.meta["about"] = (data or Data()).describe(length)
        recorded.meta["ceilings"] = measure_ceilings()
        with Workload(_environment(recorded, plan), data) as workload:
            workload.resize(length)
            run_plan([workload.pid], plan, recorded, narrate, workload)


def of_processes(pids: Sequence[int], plan: CyclePlan, output: Path, narrate: Narrator) -> None:
    """Cycle running processes together."""
    for pid in pids:
        if (state := Process(pid).state()) != "running":
            raise not_running(pid, "cycle", state)
    with recording.of_processes(pids, output) as recorded:
        recorded.meta |= ceilings_if_possible(narrate)
        run_plan(pids, plan, recorded, narrate)


def of_program(
    command: Sequence[str],
    ready: Readiness,
    then: str,
    plan: CyclePlan,
    output: Path,
    narrate: Narrator,
) -> None:
    """Start a program, cycle it once it is ready, and then "stop", "wait" for or "leave" it.

    An interrupt always leaves the program running.
    """
    preload.check_program(command)
    with recording.for_launch(output, command) as recorded, Loans() as loans:
        recorded.meta |= ceilings_if_possible(narrate)
        program = Program(command, _environment(recorded, plan), ready, narrate)
        try:
            narrate(f"Waiting for process {program.pid} to be ready")
            pids = program.wait_until_ready()
            for pid in pids:  # in case it outlives us
                loans.add(pid, *recording.STOP)
            run_plan(pids, plan, recorded, narrate)
            if then == "wait" and (status := program.wait()):
                raise Error(f"The program {describe_end(status)} after the cycle. See its output.")
        except (KeyboardInterrupt, Refused):
            then = "leave"
            raise
        finally:
            if then == "leave" and not program.has_ended():
                narrate(f"Process {program.pid} lives on. Its output goes to {program.leave()}.")
            else:
                program.stop()
