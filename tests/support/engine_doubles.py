"""Stand-ins for the few parts of vLLM and SGLang that the cache plugin touches.

They run inside allocator.py. tests/gpu has the real engines.
"""

import queue
import sys
import threading
import time
from importlib.metadata import entry_points
from types import SimpleNamespace as Parts


def kind_of(name, **parts):
    return type(name, (), parts)()


class Engine:
    def __init__(self, address, length, workers):
        storage = Parts(data_ptr=lambda: address, nbytes=lambda: length)
        self.tensors, self.workers = [Parts(untyped_storage=lambda: storage)], workers
        self.input_queue, self.is_busy, self.flushes = queue.Queue(), False, 0
        self.has_stepped = threading.Event()

    def flush(self, **_):
        self.flushes += 1
        return True

    def serve_a_request(self):
        self.has_stepped.clear()
        self.input_queue.put(("add", None))
        return self.has_stepped.wait(20)


class EngineCoreProc(Engine):
    GROUP, MODULE, LOOP = "vllm.general_plugins", "vllm.v1.engine.core", "run_busy_loop"
    reset_prefix_cache = Engine.flush

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.vllm_config = Parts(
            kv_transfer_config=None, speculative_config=None, cache_config=Parts(cache_dtype="auto")
        )
        groups = [Parts(kv_cache_spec=kind_of("FullAttentionSpec"))]
        self.scheduler = Parts(kv_cache_config=Parts(kv_cache_groups=groups))
        worker = Parts(worker=Parts(model_runner=Parts(kv_caches=self.tensors)))
        executor = "UniProcExecutor" if self.workers == 1 else "MultiprocExecutor"
        self.model_executor, self.added = kind_of(executor, driver_worker=worker), False

    def has_work(self):
        return self.is_busy or self.added

    def _handle_client_request(self, kind, _):
        assert kind == "add"
        self.added = True

    def _process_engine_step(self):
        self.added = False
        self.has_stepped.set()

    def run_busy_loop(self):
        while True:
            while not self.has_work() or not self.input_queue.empty():
                self._handle_client_request(*self.input_queue.get())
            self._process_engine_step()
            time.sleep(0.001)


class Scheduler(Engine):
    GROUP, MODULE, LOOP = "sglang.srt.plugins", "sglang.srt.managers.scheduler", "run_event_loop"
    draft_worker, enable_hisparse, enable_unified_memory = None, False, False
    disaggregation_mode, tree_cache = Parts(name="NULL"), kind_of("RadixCache")
    flush_cache = Engine.flush

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.server_args = Parts(tp_size=self.workers, pp_size=1, dp_size=1)
        flags = {"is_quantized_kv_cache": False, "post_capture_active": False}
        pool = kind_of("MHATokenToKVPool", k_buffer=self.tensors, v_buffer=[], **flags)
        self.token_to_kv_pool_allocator = Parts(get_kvcache=lambda: pool)

    def is_fully_idle(self):
        return not self.is_busy

    def process_input_requests(self, requests):
        pass

    def run_batch(self, batch):
        self.has_stepped.set()

    def run_event_loop(self):
        while True:
            requests = [] if self.input_queue.empty() else [self.input_queue.get()]
            self.process_input_requests(requests)
            if requests:
                self.run_batch(requests)
            time.sleep(0.001)


def start(name, *arguments):
    kind = {"vllm": EngineCoreProc, "sglang": Scheduler}[name]
    sys.modules[kind.MODULE] = sys.modules[__name__]
    for plugin in entry_points(group=kind.GROUP):
        plugin.load()()
    engine = kind(*arguments)
    threading.Thread(target=getattr(engine, kind.LOOP), daemon=True).start()
    assert engine.serve_a_request()
    return engine
