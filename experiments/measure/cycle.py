"""Recorded cycles of the built-in workload, a program that we start, or a running process."""

from collections.abc import Sequence
from pathlib import Path

from ckptscope import text
from ckptscope.checkpoint.accelerator import preload
from ckptscope.checkpoint.driver.results import not_running
from ckptscope.checkpoint.errors import Refused
from ckptscope.checkpoint.host.child import describe_end
from ckptscope.checkpoint.process import Process
from ckptscope.errors import Error
from ckptscope.experiments.measure.driving import Plan, Progress, run_plan
from ckptscope.experiments.measure.program import Program, Readiness
from ckptscope.experiments.measure.workload import Workload, measure_ceilings
from ckptscope.tracer import recording
from ckptscope.tracer.capture.meta import Meta


def ceilings_if_possible(progress: Progress) -> Meta:
    progress("Measuring the link")
    try:
        return {"ceilings": measure_ceilings()}
    except Error as error:  # a full GPU is no reason not to cycle what fills it
        progress(f"The link was not measured: {error}")
        return {}


def of_workload(length: int, plan: Plan, output: Path, progress: Progress) -> None:
    with recording.for_launch(output, []) as recorded:
        recorded.meta["about"] = f"the built-in workload with {text.size(length)} of data"
        recorded.meta["ceilings"] = measure_ceilings()
        with Workload(preload.environment(recorded.settings)) as workload:
            workload.resize(length)
            run_plan([workload.pid], plan, recorded, progress, workload)


def of_processes(pids: Sequence[int], plan: Plan, output: Path, progress: Progress) -> None:
    for pid in pids:
        if (state := Process(pid).state()) != "running":
            raise not_running(pid, "cycle", state)
    with recording.of_processes(pids, output) as recorded:
        recorded.meta |= ceilings_if_possible(progress)
        run_plan(pids, plan, recorded, progress)


def of_program(
    command: Sequence[str],
    ready: Readiness,
    then: str,
    plan: Plan,
    output: Path,
    progress: Progress,
) -> None:
    """`then` is "stop", "wait" or "leave". An interrupt always leaves the program running."""
    preload.check_program(command)
    with recording.for_launch(output, command) as recorded:
        recorded.meta |= ceilings_if_possible(progress)
        program = Program(command, preload.environment(recorded.settings), ready, progress)
        try:
            progress(f"Waiting for process {program.pid} to be ready")
            run_plan(program.wait_until_ready(), plan, recorded, progress)
            if then == "wait" and (status := program.wait()):
                raise Error(f"The program {describe_end(status)} after the cycle. See its output.")
        except (KeyboardInterrupt, Refused):
            then = "leave"
            raise
        finally:
            if then == "leave" and not program.has_ended():
                progress(f"Process {program.pid} lives on. Its output goes to {program.leave()}.")
            else:
                program.stop()
