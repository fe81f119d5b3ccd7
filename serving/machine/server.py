"""One model's server, taken from tier to tier. Everything here blocks, so it runs on threads."""

import http.client
import os
import re
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from ckptscope.checkpoint.accelerator import launching, preload
from ckptscope.checkpoint.accelerator.options import Options
from ckptscope.checkpoint.driver import control, guard_status, service, store
from ckptscope.checkpoint.driver.hold import PATIENCE_S, holding
from ckptscope.checkpoint.errors import NoProcess, NotCuda
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.checkpoint.job import Job
from ckptscope.errors import Error
from ckptscope.serving.config import KEY_VARIABLE, PORT, Model
from ckptscope.serving.machine import gpus, process, snapshots
from ckptscope.serving.machine.records import Record, Records, boot
from ckptscope.serving.scheduling.state import Move, Outcome, Tier
from ckptscope.text import printable

_POLL_S = 0.05
_GRACE_S = 10.0
_PROBE_S = 5.0
_TIERS = {"running": Tier.RUNNING, "parked": Tier.PARKED, "checkpointed": Tier.HOST}
_PASSING = ("no_room", "busy", "timeout")  # codes of failures that are worth another try
_NOT_INHERITED = (KEY_VARIABLE, "CKPTSCOPE_STORE")  # the second would send every swap to disk
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|\bOOM\b|free memory|failed to alloc", re.I)


class Server:
    """`uuids` are the machine's GPUs in the scheduler's order. `closing` ends a start early."""

    def __init__(
        self,
        model: Model,
        records: Records,
        uuids: Sequence[str],
        store: str | None,
        closing: threading.Event,
        notice: Callable[[str], None],
    ) -> None:
        self.model, self.log = model, records.folder / f"{model.file_name}.log"
        self.record: Record | None = None
        self.steps: dict[str, float] = {}  # the seconds of each part of the last move
        self._records, self._uuids, self._store = records, uuids, store
        self._closing, self._notice = closing, notice
        self._child: subprocess.Popen[bytes] | None = None
        self._log_start = 0
        self._tier = Tier.STOPPED
        self._parks = model.can_park
        self._suspended: set[int] = set()

    def carry_out(self, move: Move) -> Outcome:
        """Make the move, and return where the server is afterwards, also if that failed."""
        self.steps = {}
        try:
            if move.target == Tier.STOPPED:
                outcome = self.stop()
            elif move.source == Tier.STOPPED:
                outcome = self._start([self._uuids[gpu] for gpu in move.gpus])
            elif move.source == move.target:
                outcome = self._keep_copy(move.keep_copy)
            elif move.target == Tier.RUNNING:
                outcome = self._resume()
            else:
                outcome = self._suspend(move.target)
        except (Error, OSError) as error:
            outcome = self._recover(move, error)
        self._tier = outcome.tier
        return outcome

    def adopt(self, record: Record) -> Outcome:
        """Take over a server that an earlier gateway left, or stop it if it is of no use."""
        self.record = record
        process.take_port(record.port)
        same = record.fingerprint == self.model.fingerprint and {*record.gpus} <= {*self._uuids}
        if not (same and record.ready and record.is_alive):
            return self.stop()
        try:
            job = self._job()
            # The lock waits for whatever the earlier gateway had begun, and for its undoing.
            with holding(job.pids):
                if job.state() in ("locked", "mixed"):
                    job.suspend()
                outcome = self._measure(job)
        except NotCuda:
            outcome = Outcome(Tier.RUNNING, size=0)
        except Error:
            return self.stop()
        self._tier = outcome.tier
        return outcome._replace(size=outcome.size or record.size)

    def stop(self) -> Outcome:
        """End it. Only a running server is asked first, as any other could not touch CUDA."""
        if record := self.record:
            with self._timing("stop"):
                process.end(record, _GRACE_S if self._tier == Tier.RUNNING else 0)
            if self._child:
                self._child.poll()
            if self._store and self._tier < Tier.PARKED:
                snapshots.sweep(self._store, record.pins or ())
            self._records.remove(record)
            process.release_port(record.port)
        self.record, self._child, self._tier = None, None, Tier.STOPPED
        return Outcome(Tier.STOPPED)

    def death(self) -> str | None:
        """Return how the server ended, if it has."""
        status = self._child.poll() if self._child else None
        if not self.record or (status is None and (self._child or self.record.is_alive)):
            return None
        how = "" if status is None else f" with status {status}"
        how = f" by signal {-status}" if status and status < 0 else how
        return f"The server of {self.model.name} ended{how}. {self._last_words()}"

    def answers(self, patience_s: float = _PROBE_S) -> bool:
        """Return whether its `ready` path gives 200."""
        if not (record := self.record):
            return False
        connection = http.client.HTTPConnection("127.0.0.1", record.port, timeout=patience_s)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("GET", self.model.ready, headers={"Connection": "close"})
            response = connection.getresponse()
            response.read(1 << 16)
            return response.status == 200
        return False

    @contextmanager
    def _timing(self, step: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.steps[step] = time.monotonic() - began

    def _last_words(self) -> str:
        words = process.last_words(self.log, self._log_start)
        return f"Its log, {self.log}, ends: {words}" if words else "It printed nothing."

    def _job(self) -> Job:
        """Its CUDA processes, as they are now."""
        assert self.record
        root = self.record.pid
        if not (pids := [*filter(service.find_service_thread, [root, *procfs.descendants(root)])]):
            raise NotCuda(f"The server of {self.model.name} has no CUDA process.")
        return Job(pids)

    def _environment(self, port: int, uuids: Sequence[str]) -> dict[str, str]:
        model = self.model
        env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        if uuids or not model.gpu_count:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
        env["PORT"] = str(port)
        env |= {name: value.replace(PORT, str(port)) for name, value in model.env.items()}
        if model.swap == "restart":
            return env
        # The staging path's kept buffer is as large as all that the server holds on the GPU.
        options = Options(direct=model.can_park, keep=model.keep and model.can_park)
        return launching.environment(options, env)

    def _note(self, record: Record) -> None:
        self.record = record
        self._records.write(record)

    def _start(self, uuids: list[str]) -> Outcome:
        model, port = self.model, process.take_port()
        before = {gpu.uuid: gpu.free_bytes or 0 for gpu in nvml.gpus()}
        self._log_start = self.log.stat().st_size if self.log.exists() else 0
        saved = snapshots.Saved(self._store, model) if self._store and model.snapshot else None

        def note(pid: int) -> None:
            started = procfs.start_time(pid) or 0
            self._note(Record(model.name, model.fingerprint, pid, started, boot(), port, uuids))

        try:
            if not (saved and self._start_from(saved, port, uuids, note)):
                env = self._environment(port, uuids)
                words = [word.replace(PORT, str(port)) for word in model.cmd]
                if not os.path.isdir(model.cwd):
                    raise Error(
                        f"Its `cwd`, {printable(model.cwd)}, is not a folder. Correct that."
                    )
                preload.check_program(words, env.get("PATH"), model.cwd)
                self._child = process.spawn(words, env, model.cwd, self.log, note)
        finally:
            if not self.record:
                process.release_port(port)
        with self._timing("load"):
            self._await_ready()
        assert self.record
        try:
            outcome = self._measure(self._job())
        except NotCuda:
            outcome = Outcome(Tier.RUNNING, size=0)
        if outcome.size is None and uuids:
            # Its context's size will be unknown too, so that must not stay behind.
            after = {gpu.uuid: gpu.free_bytes or 0 for gpu in nvml.gpus()}
            fall = max(before.get(uuid, 0) - after.get(uuid, 0) for uuid in uuids)
            outcome = outcome._replace(size=fall if fall > 0 else None, estimated=True)
        self._parks = model.can_park and not outcome.estimated
        if saved and self._child:
            self._save(saved)
        self._note(self.record._replace(ready=True, size=outcome.size))
        return outcome

    def _start_from(
        self, saved: snapshots.Saved, port: int, uuids: list[str], note: Callable[[int], None]
    ) -> bool:
        try:
            with self._timing("snapshot"):
                pid = saved.start(port, uuids, self.log)
        except Error as error:
            if error.code == "no_room":
                raise
            self._notice(f"{self.model.name} starts afresh, not from its snapshot. {error}")
            return False
        if pid is None:
            del self.steps["snapshot"]
            return False
        note(pid)
        return True

    def _save(self, saved: snapshots.Saved) -> None:
        assert self.record
        try:
            with self._timing("save"):
                saved.save(self.record.pid, self.record.port)
        except Error as error:
            self._notice(f"{self.model.name} runs without a snapshot. {error}")

    def _await_ready(self) -> None:
        model, began = self.model, time.monotonic()
        while not self.answers(min(_PROBE_S, model.start_timeout)):
            if death := self.death():
                raise Error(death, code="no_room" if _OUT_OF_MEMORY.search(death) else None)
            if time.monotonic() - began > model.start_timeout:
                raise Error(
                    f"{model.ready} did not give 200 within {model.start_timeout:g} s. Check "
                    f"`ready`, or raise `start_timeout`. {self._last_words()}"
                )
            if self._closing.wait(_POLL_S):
                raise Error("The gateway is stopping.")

    def _size(self, job: Job) -> int | None:
        """What it holds on its fullest GPU. Where NVML has other pids than ours, its shims say."""
        assert self.record
        if listed := gpus.used_by([self.record.pid], nvml.gpus()):
            return listed[self.record.pid]
        held: Counter[str] = Counter()
        for pid in job.pids:
            if shim := control.ask_shim(pid, guard_status.SURVEY):
                held.update({uuid: use.held_bytes for uuid, use in shim.guard.survey.items()})
        return max(held.values(), default=0) or None

    def _measure(self, job: Job) -> Outcome:
        deadline = time.monotonic() + PATIENCE_S
        states = {member.state for member in job.result.members} if job.result else {job.state()}
        while any(state.is_passing for state in states) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            states = {*job.states().values()}
        if len(states) > 1 or (tier := _TIERS.get(next(iter(states)))) is None:
            raise Error(f"It is {' and '.join(sorted(states))}.", code="wrong_state")
        shims = [shim for pid in job.pids if (shim := control.ask_shim(pid))]
        stores = (store.parse(shim.fields) for shim in shims)
        pins = [found.image for found in stores if found and found.image]
        if tier == Tier.HOST and pins:
            assert self.record
            with suppress(Error, OSError):  # only a later gateway needs them written down
                self._note(self.record._replace(pins=pins))
            return Outcome(Tier.STORE)
        held = self._size(job) if tier >= Tier.PARKED else None
        host = sum(s.direct.host_bytes + (s.staging_bytes or s.kept_bytes) for s in shims)
        if tier == Tier.RUNNING:
            return Outcome(tier, size=held, host=host)
        return Outcome(tier, context=held, host=host)

    def _resume(self) -> Outcome:
        job = self._job()
        if lost := self._suspended - {*job.pids}:
            raise NoProcess(f"Its process {min(lost)} ended while it was suspended.")
        self.steps |= job.resume().steps
        return self._measure(job)

    def _suspend(self, target: Tier) -> Outcome:
        try:
            job = self._job()
        except NotCuda:
            if self._tier < Tier.RUNNING:
                raise
            return self.stop()  # known only now, since some first use CUDA for a request
        size = None
        if self._tier == Tier.RUNNING:
            size, self._suspended = self._size(job), {*job.pids}
        if target == Tier.PARKED and self._parks:
            try:
                self.steps |= job.suspend(keep_context=True).steps
                return self._measure(job)._replace(size=size)
            except Error as error:
                if error.code in _PASSING or self.death():
                    raise
                self._parks = False
                self._notice(f"{self.model.name} goes to host RAM without parking. {error}")
        folder = self._store if target == Tier.STORE else None
        try:
            self.steps |= job.suspend(store=folder).steps
        except Error as error:
            if not folder or error.code != "no_room":
                raise
            snapshots.sweep(folder)
            self.steps |= job.suspend(store=folder).steps
        return self._measure(job)._replace(size=size)

    def _keep_copy(self, keep: bool) -> Outcome:
        with suppress(NotCuda):
            job = self._job()
            with holding(job.pids):
                for pid in job.pids:
                    control.ask_shim(pid, {"COPY_AHEAD": "1"} if keep else {"PREPARE": "0"})
                return self._measure(job)
        return Outcome(Tier.RUNNING, host=0)

    def _recover(self, move: Move, error: Exception) -> Outcome:
        """Find out where a failed move left the server, and end it if it cannot be relied on."""
        code = error.code if isinstance(error, Error) else None
        outcome = Outcome(Tier.STOPPED)
        if move.source != Tier.STOPPED and (move.target <= move.source or code in _PASSING):
            with suppress(Error, OSError):
                outcome = self._measure(self._job())
        if outcome.tier == Tier.STOPPED:
            self._tier = Tier.STOPPED
            self.stop()
        verb = "start" if move.source == Tier.STOPPED else "move"
        message = f"Cannot {verb} {self.model.name}: {error}"
        return outcome._replace(error=message, no_room=code == "no_room")
