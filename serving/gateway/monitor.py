"""What operators see: the status as JSON, and Prometheus metrics."""

from collections import deque
from collections.abc import Mapping
from typing import Any

from ckptscope.serving.config import Model
from ckptscope.serving.exchange import Backend, Event, for_clients
from ckptscope.serving.gateway.metrics import Metrics
from ckptscope.serving.scheduling.state import Tier

_RECENT_SWAPS = 50
_STOPPED: dict[str, Any] = {
    **dict.fromkeys(("node", "moving_to", "pid", "port")),
    **dict.fromkeys(("error", "last_error", "last_error_time", "retry_in_s")),
    **dict.fromkeys(("gpu_bytes", "reserved_bytes", "host_bytes"), 0),
    **dict.fromkeys(("in_flight", "waiting", "failures"), 0),
    "state": Tier.STOPPED.word,
    **dict.fromkeys(("draining", "retiring", "copying"), False),
    "gpus": [],
    "replicas": [],
}


def _without_log(row: Mapping[str, Any]) -> dict[str, Any]:
    shown = {key: value for key, value in row.items() if key != "log_tail"}
    return shown | {key: for_clients(row[key]) for key in ("error", "last_error") if row.get(key)}


class Monitor:
    """Counts the events that it is shown. The present state is asked of `backend` when needed."""

    backend: Backend

    def __init__(self, models: Mapping[str, Model]) -> None:
        self.models = models
        self._swaps: deque[Event] = deque(maxlen=_RECENT_SWAPS)
        self._metrics = Metrics(self.status)
        self.registry = self._metrics.registry

    def count(self, event: Event) -> None:
        """Take one event into the metrics and the list of recent swaps."""
        self._metrics.count(event)
        if event["event"] == "swap":
            self._swaps.appendleft(event)

    def status(self, with_logs: bool = False) -> dict[str, Any]:
        """Return the machines, each model where it is warmest, and the latest swaps.

        What a failed server printed may hold secrets, so it is there only `with_logs`.
        """
        shown = dict if with_logs else _without_log
        nodes = [
            node | {"models": {name: shown(row) for name, row in node["models"].items()}}
            for node in self.backend.status()
        ]
        models = {name: {**_STOPPED, "pinned": model.pin} for name, model in self.models.items()}
        found = [(name, row, node) for node in nodes for name, row in node["models"].items()]
        found.sort(key=lambda one: (Tier[one[1]["state"].upper()], one[1]["waiting"]))
        for name, row, node in found:
            if name in models:  # else a reload has removed it, and it is finishing its requests
                models[name] |= row | {"node": node["name"]}
        swaps, problems = [*map(shown, self._swaps)], self.backend.problems()
        return {
            "version": 1,
            "nodes": nodes,
            "models": models,
            "swaps": swaps,
            "problems": problems,
        }
