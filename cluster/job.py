"""Suspend and resume processes on several Ray nodes as one."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayError

from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import Unreachable
from ckptscope.checkpoint.job import DEFAULT_TIMEOUT_MS, Job
from ckptscope.checkpoint.transition import operations
from ckptscope.checkpoint.transition.result import Result
from ckptscope.checkpoint.transition.runner import Transition
from ckptscope.cluster.nodes import living, start_actor
from ckptscope.errors import Error, UsageError


class _Share:
    """The actor for one node's part of a job. It keeps a transition open from stage to stage.

    If it dies meanwhile, as it does with its owner, that transition's guardian cleans up.
    """

    def __init__(self, pids: list[int], tree: bool) -> None:
        self._pids, self._tree = pids, tree
        self._open = ExitStack()

    def take(self, stage: str, *arguments: Any) -> Any:
        """Run a stage. A failure undoes this node's steps, and is returned as it is."""
        try:
            with self._open:
                value = getattr(self, f"_{stage}")(*arguments)
                kept = self._open.pop_all()
        except Error as error:
            return error
        self._open = kept
        return value

    def _states(self) -> dict[int, State]:
        return Job(self._pids, tree=self._tree).states()

    def _hold(self, verb: str, timeout_ms: int, wait: float) -> None:
        clients = [Client(pid) for pid in Job(self._pids, tree=self._tree).pids]
        transition = Transition(clients, verb, timeout_ms=timeout_ms, wait_s=wait)
        self._run = self._open.enter_context(transition)

    def _lock(self) -> None:
        self._run.lock(self._run.among(State.RUNNING))

    def _checkpoint(self, keep_context: bool, store: str | None) -> None:
        operations.suspend(self._run, keep_context=keep_context, store=store)

    def _restore(self, wait: float) -> None:
        self._run.restore(self._run.among(State.PARKED, State.CHECKPOINTED), {}, False, wait)

    def _finish(self, unlock: bool) -> Result:
        if unlock:
            self._run.let_run(self._run.among(State.LOCKED))
        self._open.close()
        return self._run.result

    def _undo(self) -> None:
        raise Error("Another node failed.")


class ClusterJob:
    """Processes on several Ray nodes that go off their GPUs, and come back, together.

    `pids` has the pids on each node, by Ray's node id. With `tree`, the job is every CUDA process
    at or below them. Call `ray.init` first. Errors are those of `Job`, and name their node.
    """

    def __init__(self, pids: Mapping[str, Iterable[int]], *, tree: bool = False) -> None:
        if not pids:
            raise UsageError("A job needs at least one process.")
        if not ray.is_initialized():
            raise UsageError("Join the Ray cluster first, with ray.init().")
        if unknown := pids.keys() - living().keys():
            raise Unreachable(f"There is no node {unknown.pop()}. Use a NodeID of ray.nodes().")
        self._shares = {node: start_actor(_Share, node, [*own], tree) for node, own in pids.items()}

    def states(self) -> dict[str, dict[int, State]]:
        """Return the state of each process, by its node and pid."""
        return self._everywhere("states")

    def suspend(
        self,
        timeout_ms: int = DEFAULT_TIMEOUT_MS,
        *,
        keep_context: bool = False,
        store: str | None = None,
    ) -> dict[str, Result]:
        """Lock everywhere, and only then checkpoint. If any node fails, all are put back."""
        hold, checkpoint = ("hold", "suspend", timeout_ms, 0), ("checkpoint", keep_context, store)
        return self._in_stages(hold, ("lock",), checkpoint, ("finish", False))

    def resume(self, *, timeout_ms: int = DEFAULT_TIMEOUT_MS, wait: float = 0) -> dict[str, Result]:
        """Restore everywhere, and only then unlock. If any node fails, all stay suspended."""
        hold = ("hold", "resume", timeout_ms, wait)
        return self._in_stages(hold, ("restore", wait), ("finish", True))

    def _in_stages(self, *stages: tuple[Any, ...]) -> dict[str, Result]:
        try:
            return [self._everywhere(*stage) for stage in stages][-1]
        except BaseException:
            self._gather("undo")
            raise

    def _everywhere(self, *stage: Any) -> dict[str, Any]:
        answers = self._gather(*stage)
        for node, answer in answers.items():
            if isinstance(answer, Error):
                answer.args = (f"On node {node[:8]}: {answer}",)
                raise answer
        return answers

    def _gather(self, *stage: Any) -> dict[str, Any]:
        """Run a stage on every node at once, and wait for all, whatever becomes of each."""
        answers = {node: share.take.remote(*stage) for node, share in self._shares.items()}
        for node, pending in answers.items():
            try:
                answers[node] = ray.get(pending)
            except RayError as error:
                answers[node] = Unreachable(f"Its actor failed: {error}")
        return answers
