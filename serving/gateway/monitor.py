"""What operators see: the status as JSON, and Prometheus metrics."""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ckptscope.serving.config import Model
from ckptscope.serving.exchange import Backend, Event
from ckptscope.serving.scheduling.state import Tier

_RECENT_SWAPS = 50
_BUCKETS_S = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60, 300)
_STOPPED: dict[str, Any] = {
    **dict.fromkeys(("node", "moving_to", "pid", "port", "error")),
    **dict.fromkeys(("gpu_bytes", "host_bytes", "in_flight", "waiting"), 0),
    "state": Tier.STOPPED.word,
    "draining": False,
    "copying": False,
    "gpus": [],
}
_GAUGES = {
    "in_flight": "Requests that the model's server is answering",
    "waiting": "Requests that wait for the model",
    "gpu_bytes": "Memory that the model has on each of its GPUs",
    "host_bytes": "Host RAM that the model's image or kept copy takes",
}


class Monitor(Collector):
    """Counts the events that it is shown. The present state is asked of `backend` when needed."""

    backend: Backend

    def __init__(self, models: Mapping[str, Model]) -> None:
        self._models = models
        self._swaps: deque[Event] = deque(maxlen=_RECENT_SWAPS)
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "ckptscope", "registry": self.registry}
        timed: dict[str, Any] = common | {"buckets": _BUCKETS_S}
        self._requests = Counter("requests", "Requests, by status", ("model", "status"), **common)
        self._crashes = Counter("crashes", "Servers that died or hung", ("model",), **common)
        self._failures = Counter("swap_failures", "Failed starts and moves", ("model",), **common)
        self._waits = Histogram("wait_seconds", "Waits for a model", ("model",), **timed)
        self._moves = Histogram("swap_seconds", "Moves", ("model", "from", "to"), **timed)

    def count(self, event: Event) -> None:
        """Take one event into the metrics and the list of recent swaps."""
        model = event.get("model") or ""
        if event["event"] == "request":
            self._requests.labels(model, event["status"]).inc()
            if event["waited_s"] is not None:
                self._waits.labels(model).observe(event["waited_s"])
        elif event["event"] == "crash":
            self._crashes.labels(model).inc()
        elif event["event"] == "swap":
            self._swaps.appendleft(event)
            if event["error"]:
                self._failures.labels(model).inc()
            else:
                self._moves.labels(model, event["from"], event["to"]).observe(event["seconds"])

    def status(self) -> dict[str, Any]:
        """Return the machines, each model where it is warmest, and the latest swaps."""
        nodes = self.backend.status()
        models = {name: {**_STOPPED, "pinned": model.pin} for name, model in self._models.items()}
        found = [(name, row, node) for node in nodes for name, row in node["models"].items()]
        found.sort(key=lambda one: (Tier[one[1]["state"].upper()], one[1]["waiting"]))
        for name, row, node in found:
            models[name] |= row | {"node": node["name"]}
        return {"version": 1, "nodes": nodes, "models": models, "swaps": list(self._swaps)}

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self.status()
        yield GaugeMetricFamily("ckptscope_nodes", "Machines in use", len(status["nodes"]))
        states = GaugeMetricFamily(
            "ckptscope_model_state", "1 for the tier that a model is in", labels=("model", "state")
        )
        for name, row in status["models"].items():
            for tier in Tier:
                states.add_metric((name, tier.word), row["state"] == tier.word)
        yield states
        for key, meaning in _GAUGES.items():
            gauge = GaugeMetricFamily(f"ckptscope_model_{key}", meaning, labels=("model",))
            for name, row in status["models"].items():
                gauge.add_metric((name,), row[key])
            yield gauge
