"""SGLang's scheduler has the cache, and goes round its loop whether or not it has work."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from .dropping import Dropper, is_understood, storage_of

KNOWN_VERSION = "0.5.17"
# These keep nothing of the cache's outside what `flush_cache` empties.
PLAIN_TREES = {"RadixCache", "ChunkCache"}


class Scheduler:
    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    @property
    def _pool(self) -> Any:
        return self._scheduler.token_to_kv_pool_allocator.get_kvcache()

    def obstacle(self) -> str | None:
        scheduler, arguments, pool = self._scheduler, self._scheduler.server_args, self._pool
        if arguments.tp_size * arguments.pp_size * arguments.dp_size > 1:
            return "it has several schedulers"
        if scheduler.draft_worker or scheduler.disaggregation_mode.name != "NULL":
            return "it decodes speculatively or is disaggregated"
        if scheduler.enable_hisparse or scheduler.enable_unified_memory:
            return "it moves its cache by itself"
        if (tree := type(scheduler.tree_cache).__name__) not in PLAIN_TREES:
            return f"its prefix cache is a {tree}"
        if type(pool).__name__ != "MHATokenToKVPool":
            return f"its cache is a {type(pool).__name__}"
        if pool.is_quantized_kv_cache or pool.post_capture_active:
            return "its cache is quantized, or is mapped after the graphs are captured"
        return None

    def ranges(self) -> set[tuple[int, int]]:
        return {storage_of(tensor) for tensor in (*self._pool.k_buffer, *self._pool.v_buffer)}

    def forget(self) -> bool:
        scheduler = self._scheduler
        return bool(scheduler.is_fully_idle() and scheduler.flush_cache(empty_cache=False))

    def wake(self) -> None:
        pass


def attach(scheduler: Any) -> None:
    dropper = Dropper(Scheduler(scheduler))
    take, run = scheduler.process_input_requests, scheduler.run_batch

    def take_and_answer(requests: Any) -> None:
        take(requests)
        dropper.poll()

    def use_and_run(*arguments: Any, **named: Any) -> Any:
        dropper.use()
        return run(*arguments, **named)

    if dropper.start():
        scheduler.process_input_requests, scheduler.run_batch = take_and_answer, use_and_run


def register() -> None:
    if not is_understood("sglang", KNOWN_VERSION):
        return
    kind = import_module("sglang.srt.managers.scheduler").Scheduler
    run = kind.run_event_loop

    def attach_and_run(scheduler: Any) -> Any:
        attach(scheduler)
        return run(scheduler)

    kind.run_event_loop = attach_and_run
