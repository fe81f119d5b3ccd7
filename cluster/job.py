"""Suspend and resume processes on several Ray nodes as one."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import ray
from ray.exceptions import RayError

from ckptscope.checkpoint import listing
from ckptscope.checkpoint.driver.client import Client
from ckptscope.checkpoint.driver.state import State
from ckptscope.checkpoint.errors import Unreachable
from ckptscope.checkpoint.job import DEFAULT_TIMEOUT_MS
from ckptscope.checkpoint.transition.requests import Resume, Suspend
from ckptscope.checkpoint.transition.result import Result
from ckptscope.checkpoint.transition.roster import Roster
from ckptscope.checkpoint.transition.rounds import Rounds, conduct
from ckptscope.cluster.nodes import living, start_actor
from ckptscope.errors import Error, UsageError
from ckptscope.text import folder_name


class _NodePart:
    """The actor for one node's part of a job. It keeps an operation open from stage to stage.

    If it dies meanwhile, as it does with its owner, that operation's guardian cleans up.
    """

    def __init__(self, pids: list[int], tree: bool) -> None:
        self._pids, self._tree = pids, tree
        self._open = ExitStack()

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call one of the methods below. A failure undoes this node's steps, and is returned."""
        try:
            with self._open:
                value = method(self, *arguments)
                kept = self._open.pop_all()
        except Error as error:
            return error
        self._open = kept
        return value

    @cached_property
    def _roster(self) -> Roster:
        return Roster([Client(pid) for pid in self._pids], self._tree)

    def states(self) -> dict[int, State]:
        return listing.states(self._roster.look())

    def begin(self, verb: str, how: dict[str, Any]) -> None:
        self._rounds = self._open.enter_context(Rounds(self._roster, verb, **how))

    def go_on(self, method: Callable[..., object], *arguments: object) -> object:
        return method(self._rounds, *arguments)

    def finish(self) -> Result:
        self._open.close()
        return self._rounds.first.result

    def undo(self) -> None:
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
        self._parts = {
            node: start_actor(_NodePart, node, [*own], tree) for node, own in pids.items()
        }

    def states(self) -> dict[str, dict[int, State]]:
        """Return the state of each process, by its node and pid."""
        return self._everywhere(_NodePart.states)

    def suspend(
        self,
        timeout_ms: int = DEFAULT_TIMEOUT_MS,
        *,
        keep_context: bool = False,
        store: str | None = None,
    ) -> dict[str, Result]:
        """Lock everywhere, and only then checkpoint. If any node fails, all are put back."""
        folder = None if store is None else folder_name(store)
        return self._carry_out(Suspend(False, bool(keep_context), folder), "suspend", timeout_ms)

    def resume(self, *, timeout_ms: int = DEFAULT_TIMEOUT_MS, wait: float = 0) -> dict[str, Result]:
        """Restore everywhere, and only then unlock. If any node fails, all stay suspended."""
        request = Resume({}, wait_s=wait)
        # A node whose actor dies must not run on alone.
        return self._carry_out(request, "resume", timeout_ms, wait_s=wait, is_temporary=True)

    def _carry_out(
        self, request: Suspend | Resume, verb: str, timeout_ms: int, **how: object
    ) -> dict[str, Result]:
        try:
            self._everywhere(_NodePart.begin, verb, {"timeout_ms": timeout_ms, **how})
            conduct(request, lambda *call: [*self._everywhere(_NodePart.go_on, *call).values()])
            return self._everywhere(_NodePart.finish)
        except BaseException:
            self._gather(_NodePart.undo)
            raise

    def _everywhere(self, *call: Any) -> dict[str, Any]:
        answers = self._gather(*call)
        for node, answer in answers.items():
            if isinstance(answer, Error):
                answer.args = (f"On node {node[:8]}: {answer}",)
                raise answer
        return answers

    def _gather(self, *call: Any) -> dict[str, Any]:
        """Make a call on every node at once, and wait for all, whatever becomes of each."""
        answers = {node: part.call.remote(*call) for node, part in self._parts.items()}
        for node, pending in answers.items():
            try:
                answers[node] = ray.get(pending)
            except RayError as error:
                answers[node] = Unreachable(f"Its actor failed: {error}")
        return answers
