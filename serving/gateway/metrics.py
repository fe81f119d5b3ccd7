"""Prometheus metrics: events are counted as they come, and the status is read at each scrape."""

from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ckptscope.serving.exchange import Event
from ckptscope.serving.scheduling.state import Tier

_BUCKETS_S = (0.001, 0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60, 300)
_GAUGES = {
    "in_flight": "Requests that the model's servers are answering",
    "waiting": "Requests that wait for the model",
    "gpu_bytes": "Memory that the model has on each of its GPUs",
    "host_bytes": "Host RAM that the model's images or kept copies take",
}
# By the field of a request's event: the histogram's name, and its meaning.
_TIMES = {
    "waited_s": ("wait_seconds", "Waits for a model"),
    "seconds": ("request_seconds", "Requests from arrival to the last byte"),
    "first_token_s": ("first_token_seconds", "Streams from arrival to the first token"),
}


class Metrics(Collector):
    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status = status
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "ckptscope", "registry": self.registry}
        timed: dict[str, Any] = common | {"buckets": _BUCKETS_S}
        self._requests = Counter("requests", "Requests, by status", ("model", "status"), **common)
        self._tokens = Counter("tokens", "Tokens that answers report", ("model", "kind"), **common)
        self._crashes = Counter("crashes", "Servers that died or hung", ("model",), **common)
        self._failures = Counter("swap_failures", "Failed starts and moves", ("model",), **common)
        self._reloads = Counter("reloads", "Reloads of the file", ("result",), **common)
        self._moves = Histogram("swap_seconds", "Moves", ("model", "from", "to"), **timed)
        self._times = {
            field: Histogram(name, meaning, ("model",), **timed)
            for field, (name, meaning) in _TIMES.items()
        }

    def count(self, event: Event) -> None:
        model, kind = event.get("model") or "", event["event"]
        if kind == "request":
            self._count_request(model, event)
        elif kind == "crash":
            self._crashes.labels(model).inc()
        elif kind == "swap" and event["error"]:
            self._failures.labels(model).inc()
        elif kind == "swap":
            self._moves.labels(model, event["from"], event["to"]).observe(event["seconds"])
        elif kind in ("reloaded", "reload_failed"):
            self._reloads.labels("ok" if kind == "reloaded" else "failed").inc()

    def _count_request(self, model: str, event: Event) -> None:
        self._requests.labels(model, event["status"]).inc()
        if event["waited_s"] is None:  # no server saw it
            return
        for field, histogram in self._times.items():
            if field in event:
                histogram.labels(model).observe(event[field])
        for kind in ("input", "output"):
            if count := event.get(f"{kind}_tokens"):
                self._tokens.labels(model, kind).inc(count)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status()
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
