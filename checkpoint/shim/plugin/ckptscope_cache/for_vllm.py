"""vLLM's engine core has the scheduler and, on one GPU, the worker with the cache."""

from __future__ import annotations

import time
from importlib import import_module
from typing import Any

from .dropping import Dropper, is_understood, storage_of

KNOWN_VERSION = "0.26.0"
# Their buffers start as zeros, and hold nothing but the blocks' keys and values.
PLAIN_LAYERS = {"FullAttentionSpec", "SlidingWindowSpec"}
PLAIN_TYPES = {"auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2"}
OUR_REQUEST = object()


class Core:
    def __init__(self, core: Any) -> None:
        self._core = core

    def obstacle(self) -> str | None:
        core, config = self._core, self._core.vllm_config
        groups = core.scheduler.kv_cache_config.kv_cache_groups
        if type(core.model_executor).__name__ != "UniProcExecutor":
            return "its workers are processes of their own"
        if config.kv_transfer_config or config.speculative_config:
            return "it has a KV connector or decodes speculatively"
        if others := {type(group.kv_cache_spec).__name__ for group in groups} - PLAIN_LAYERS:
            return f"it has layers of the kind {min(others)}"
        if config.cache_config.cache_dtype not in PLAIN_TYPES:
            return f"its cache has the type {config.cache_config.cache_dtype}"
        return None

    def ranges(self) -> set[tuple[int, int]]:
        runner = self._core.model_executor.driver_worker.worker.model_runner
        return {storage_of(tensor) for tensor in runner.kv_caches}

    def forget(self) -> bool:
        return not self._core.has_work() and bool(self._core.reset_prefix_cache())

    def wake(self) -> None:
        self._core.input_queue.put_nowait((OUR_REQUEST, None))


def attach(core: Any) -> None:
    dropper = Dropper(Core(core))
    handle, step = core._handle_client_request, core._process_engine_step

    def handle_ours_too(kind: object, request: object) -> None:
        if kind is not OUR_REQUEST:
            handle(kind, request)
        answer()

    def step_and_answer() -> Any:
        dropper.use()
        result = step()
        answer()
        return result

    def answer() -> None:
        dropper.poll()
        # With no work, as when it is paused, the core would sleep on the request.
        while dropper.is_asked and not core.has_work() and core.input_queue.empty():
            time.sleep(0.05)
            dropper.poll()

    if dropper.start():
        core._handle_client_request, core._process_engine_step = handle_ours_too, step_and_answer


def register() -> None:
    if not is_understood("vllm", KNOWN_VERSION):
        return
    kind = import_module("vllm.v1.engine.core").EngineCoreProc
    run = kind.run_busy_loop

    def attach_and_run(core: Any) -> Any:
        attach(core)
        return run(core)

    kind.run_busy_loop = attach_and_run
