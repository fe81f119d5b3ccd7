"""A model's snapshot, from which any machine that shares the store or the remote can start it."""

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptscope.checkpoint.errors import Cancelled, Damaged
from ckptscope.errors import Error
from ckptscope.serving.engines import known
from ckptscope.serving.machine import questions, start_settings, storage, swapping
from ckptscope.serving.machine.server import PROBE_S, Server
from ckptscope.snapshots import inputs, machine
from ckptscope.snapshots.errors import CriuFailed
from ckptscope.snapshots.store import Store
from ckptscope.store import record, repository
from ckptscope.store.errors import DiskFull
from ckptscope.store.folder import Folder
from ckptscope.store.local import Local
from ckptscope.store.remote.repository import Remote
from ckptscope.text import printable

_MOST_BAD = 2  # snapshots in a row, after which a model goes without
_MOST_TRIED = 3  # of a remote's snapshots, from the newest


@dataclass
class _History:
    """What has become of one model's snapshots since the gateway started."""

    bad_in_a_row: int = 0
    given_up: set[str] = field(default_factory=set)  # their ids
    shared: set[tuple[str, str]] = field(default_factory=set)  # a remote and an id, once pushed


_histories: dict[tuple[str, str], _History] = {}  # by store and the start of their names


class _Candidate(NamedTuple):
    name: str
    id: str
    found: record.SnapshotRecord


def _kind_of_machine() -> str:
    here = machine.describe({})
    kind = here.architecture, here.cpu_features, here.driver, sorted({g.name for g in here.gpus})
    return hashlib.sha256(repr(kind).encode()).hexdigest()[:8]


class Saved:
    """The snapshots of one model, for one start of a server.

    A name has the model's fingerprint, so that a changed command never meets an old snapshot, and
    the kind of machine, so that each kind keeps its own. It ends with the port that was `${PORT}`,
    since the server may listen on others too.
    """

    def __init__(self, folder: str, server: Server) -> None:
        self._server, self._model, self._notice = server, server.model, server.site.notice
        self._store, self._local = Store(folder), Local(Folder(folder))
        self._url, self._prefix = server.site.config.remote, storage.prefix(server.model)
        self._history = _histories.setdefault((folder, self._prefix), _History())
        self._watch: inputs.Watch | None = None
        self._tried: _Candidate | None = None
        self._example: list[Any] = []

    def watch(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the environment for a fresh start, in which its inputs are noted for `save`."""
        try:
            if self._history.bad_in_a_row < _MOST_BAD:
                self._watch = inputs.Watch(env, start_settings.of(self._model, env))
        except OSError as error:
            self._notice(f"{self._model.name} runs without a snapshot. {printable(str(error))}.")
        return self._watch.environment if self._watch else dict(env)

    def save(self) -> None:
        """Save the server that was watched, and leave it running. Outdated snapshots go."""
        if not self._watch or not (started := self._server.record):
            return
        if known.identify(self._model.cmd) and (question := questions.find(self._server)):
            first, second = (question.answer_of(self._server) for _ in range(2))
            if first is not None and first == second:
                self._watch.example = [question.path, question.body, first]
        name = f"{self._prefix}{_kind_of_machine()}-{started.port}"
        storage.expect_pins(self._server, self._server.cuda_pids)
        self._store.save(name, started.pid, replace=True, watch=self._watch)
        self._remove(*(other for other in self._outdated() if other != name))
        storage.trim(self._server.site)
        self._share(name, replace=True)

    def start(self, port: int, uuids: Sequence[str], env: Mapping[str, str]) -> int | None:
        """Start a server from it on those GPUs and return its pid, or None if none is of use.

        `env` is the environment that a fresh start would get.
        """
        if self._tried or self._history.bad_in_a_row >= _MOST_BAD:
            return None
        settings, reasons = start_settings.of(self._model, env), list[str]()
        chosen, url = self._choose(self._local, settings, reasons), None
        if (
            not chosen
            and (url := self._url)
            and (chosen := self._choose(Remote(url), settings, reasons))
        ):
            self._history.shared.add((url, chosen.id))
            self._remove(*self._outdated())
        if not chosen:
            for why in reasons[:1]:
                self._notice(
                    f"{self._model.name} starts afresh, since its snapshot is stale: {why}"
                )
            return None
        gpus = [gpu.uuid for gpu in chosen.found.machine.gpus if gpu.held_bytes]
        moves = dict(zip(gpus, uuids, strict=False)) if {*gpus} != {*uuids} else None
        ports, self._tried = {int(chosen.name.rpartition("-")[2]): port}, chosen
        try:
            with self._server.timing("pull" if url else "snapshot"):
                store, log = Store(self._store.folder, progress=self._go_on), self._server.log
                return store.start(
                    chosen.name, ports=ports, log=log, device_map=moves, pull=url
                ).pid
        except DiskFull as error:  # which the scheduler must not take for a full GPU
            raise Error(str(error)) from None
        except (CriuFailed, Damaged) as error:
            self.give_up(str(error), is_bad=isinstance(error, CriuFailed))
            return None

    def confirm(self) -> None:
        """Raise an error unless the server from `start`, which is ready, answers as it should."""
        assert self._tried
        if self._example:
            path, body, expected = self._example
            self._server.allow(questions.LONGEST_S + PROBE_S)
            with self._server.timing("check"):
                answer = questions.Question(path, body).answer_of(self._server)
            if answer != expected:
                gave = "no answer" if answer is None else ascii(answer)
                raise Error(f"A request gave {gave}, and gave {expected!a} before the save.")
        self._history.bad_in_a_row = 0
        if "pull" in self._server.steps:
            storage.trim(self._server.site)
        self._share(self._tried.name, replace=False)

    def give_up(self, why: str, is_bad: bool = True) -> None:
        """Remove the snapshot of `start`. One that `is_bad` is not pulled again."""
        tried = self._tried
        assert tried
        if is_bad:
            self._history.bad_in_a_row += 1
            self._history.given_up.add(tried.id)
        then = (
            "It gets no other until the gateway restarts or its settings change."
            if self._history.bad_in_a_row >= _MOST_BAD
            else "It starts afresh, and is saved again."
        )
        self._notice(f"The snapshot of {self._model.name} is given up. {why} {then}")
        with suppress(Error, OSError):
            if (there := self._local.index(tried.name)) and there.id == tried.id:
                self._remove(tried.name)

    def _candidates(self, where: repository.Repository) -> Iterator[_Candidate]:
        for name in where.names():
            if name.startswith(self._prefix) and storage.SNAPSHOT_NAME.fullmatch(name):
                with suppress(Damaged):  # the next save outdates it
                    if (index := where.index(name)) and index.id not in self._history.given_up:
                        found = record.decode(memoryview(index.record), name)
                        if not machine.mismatch(found.machine):
                            yield _Candidate(name, index.id, found)

    def _choose(
        self, where: repository.Repository, settings: Mapping[str, str], reasons: list[str]
    ) -> _Candidate | None:
        """Return the newest that can start here and is not stale. Add why each newer one is."""
        newest_first = sorted(self._candidates(where), key=lambda each: -each.found.created)
        for each in newest_first[:_MOST_TRIED]:
            if not (part := next((p for p in each.found.parts if p.path == inputs.PART), None)):
                self._notice(
                    f"The snapshot {each.name} does not say what {self._model.name} read, so new "
                    "weights go unnoticed. Remove it to have one saved that does."
                )
                return each
            with where.source(each.name) as source:
                taken_in = inputs.decode(repository.read_part(source, part), each.name)
            if not (why := taken_in.why_stale(settings, self._go_on)):
                self._example = taken_in.example
                return each
            reasons.append(why)
        return None

    def _go_on(self, step: str, done: int, total: int) -> None:
        """Reading the weights, and pulling, take as long as they take while they are wanted."""
        if self._server.unwanted.is_set() or self._server.site.closing.is_set():
            raise Cancelled("It is no longer wanted.")
        self._server.allow(max(self._model.start_timeout, swapping.DISK_S))

    def _share(self, name: str, replace: bool) -> None:
        """Push it in the background, if need be. After a failure, the next start tries again."""

        def push(url: str) -> None:
            try:
                index = self._local.index(name)
                if index and (url, index.id) not in self._history.shared:
                    if replace or not Remote(url).index(name):
                        self._store.push(name, url, replace=replace)
                    self._history.shared.add((url, index.id))
            except (Error, OSError) as error:
                self._notice(
                    f"Other machines cannot have the snapshot of {self._model.name}. {error}"
                )

        if self._url:
            threading.Thread(target=push, args=(self._url,), name="push", daemon=True).start()

    def _outdated(self) -> Iterator[str]:
        """Yield all of the model's snapshots, but for current ones of other kinds of machine."""
        matches = map(storage.SNAPSHOT_NAME.fullmatch, self._local.names())
        names = [found[0] for found in matches if found and found["model"] == self._model.file_name]
        for each in self._store.snapshots(*names) if names else ():
            if not (each.name.startswith(self._prefix) and each.mismatch):
                yield each.name

    def _remove(self, *names: str) -> None:
        """If the store is in use, they are withdrawn, and a later collection frees their space."""
        with suppress(Error, OSError):
            if names:
                self._store.remove(*names, wait=0)
