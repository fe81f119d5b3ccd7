"""A model's snapshot in the store, from which any machine that shares the store can start it."""

import hashlib
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ckptscope.checkpoint.shim.channel import LIBRARY
from ckptscope.errors import Error
from ckptscope.serving.config import Model
from ckptscope.snapshots import inputs, machine
from ckptscope.snapshots.store import Snapshot, Store
from ckptscope.store import pins
from ckptscope.store.folder import Folder
from ckptscope.store.progress import ignore
from ckptscope.text import printable

# These differ from start to start, or from one login, unit, pod or node to the next.
_PASSING_VARIABLES = re.compile(
    r"PORT|CUDA_VISIBLE_DEVICES|NVIDIA_VISIBLE_DEVICES|(VLLM|LLAMA)_API_KEY"
    r"|CKPTSCOPE_(SERVER_KEY|READS|CRIU|RUNTIME_DIR)"
    r"|_|(OLD)?PWD|SHLVL|HOSTNAME|MAIL|DISPLAY|WINDOWID|LINES|COLUMNS|LS_COLORS|(COLOR)?TERM.*"
    r"|(SSH|SUDO|XDG_SESSION|DBUS|GPG|VSCODE|RAY|LISTEN|WATCHDOG|MEMORY_PRESSURE)_.*|TMUX.*|STY"
    r"|XDG_(STATE_HOME|RUNTIME_DIR)|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|MANAGERPID"
    r"|(MY_)?(POD|NODE|HOST)_(NAME|IP|UID)|.*_SERVICE_(HOST|PORT.*)|.*_PORT_\d+_(TCP|UDP).*"
)
_MOST_BAD = 2  # snapshots in a row, after which a model goes without

_bad: Counter[tuple[str, str]] = Counter()  # by store and the start of their names


def _kind_of_machine() -> str:
    here = machine.describe({})
    kind = here.architecture, here.cpu_features, here.driver, sorted({g.name for g in here.gpus})
    return hashlib.sha256(repr(kind).encode()).hexdigest()[:8]


class Saved:
    """The snapshots of one model, for one start of it.

    A name has the model's fingerprint, so that a changed command never meets an old snapshot, and
    the kind of machine, so that each kind keeps its own. It ends with the port that was `${PORT}`,
    since the server may listen on others too.
    """

    def __init__(
        self, folder: str, model: Model, notice: Callable[[str], None] = lambda _: None
    ) -> None:
        self._store, self._model, self._notice = Store(folder), model, notice
        self._prefix = f"{model.file_name}-{model.fingerprint}-"
        self._key = folder, self._prefix
        self._watch: inputs.Watch | None = None
        self._can_save = True
        self._tried: Snapshot | None = None

    def watch(self, env: Mapping[str, str]) -> dict[str, str]:
        """Return the environment for a fresh start, in which its inputs are noted for `save`."""
        if _bad[self._key] >= _MOST_BAD:
            return dict(env)
        try:
            self._watch = inputs.Watch(env, self._settings(env))
        except OSError as error:
            self._notice(f"{self._model.name} runs without a snapshot. {printable(str(error))}.")
            self._can_save = False
            return dict(env)
        return self._watch.environment

    def save(self, pid: int, port: int) -> None:
        """Save the server and leave it running. The snapshots that this one outdates go."""
        if _bad[self._key] >= _MOST_BAD or not self._can_save:
            return
        name = f"{self._prefix}{_kind_of_machine()}-{port}"
        self._store.save(name, pid, replace=True, watch=self._watch)
        others = (each for each in self._of_model() if each.name != name)
        self._remove(s.name for s in others if not (s.name.startswith(self._prefix) and s.mismatch))

    def start(
        self, port: int, uuids: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> int | None:
        """Start a server from it on those GPUs and return its pid, or None if none is of use.

        `env` is the environment that a fresh start would get.
        """
        current = (each for each in self._of_model() if each.name.startswith(self._prefix))
        usable = [each for each in current if not each.mismatch]
        if not usable or _bad[self._key] >= _MOST_BAD:
            return None
        found = max(usable, key=lambda each: each.created)
        if env is not None and (why := self._why_stale(found.name, env)):
            self._notice(f"{self._model.name} starts afresh, since its snapshot is stale: {why}")
            return None
        moves = dict(zip(found.gpus, uuids, strict=False)) if {*found.gpus} != {*uuids} else None
        ports, self._tried = {int(found.name.rpartition("-")[2]): port}, found
        try:
            return self._store.start(found.name, ports=ports, log=log, device_map=moves).pid
        except Error as error:
            _bad[self._key] += error.code == "criu"
            raise

    def confirm(self) -> None:
        """Note that the server from `start` works."""
        del _bad[self._key]

    def give_up(self, why: str) -> None:
        """Remove the snapshot of `start`, whose server did not work, if it is still there."""
        _bad[self._key] += 1
        then = (
            "It gets no other until the gateway restarts or its settings change."
            if _bad[self._key] >= _MOST_BAD
            else "It starts afresh, and is saved again."
        )
        self._notice(f"The snapshot of {self._model.name} is given up. {why} {then}")
        self._remove(each.name for each in self._of_model() if each == self._tried)

    def _settings(self, env: Mapping[str, str]) -> dict[str, str]:
        """What a start depends on, beside the model's fingerprint and the files that it reads."""
        model, preloads = self._model, env.get("LD_PRELOAD", "").replace(":", " ").split()
        lasting = {
            f"${name}": value
            for name, value in env.items()
            if not _PASSING_VARIABLES.fullmatch(name) and name not in model.env
            if not (name.endswith("_PORT") and value.startswith("tcp://"))  # Kubernetes's
        }
        program = os.path.join(model.cwd, model.cmd[0]) if os.sep in model.cmd[0] else model.cmd[0]
        return lasting | {
            "$LD_PRELOAD": " ".join(each for each in preloads if not each.endswith(LIBRARY)),
            "its folder": os.path.realpath(model.cwd),
            "its program": os.path.realpath(shutil.which(program, path=env.get("PATH")) or "/"),
        }

    def _why_stale(self, name: str, env: Mapping[str, str]) -> str | None:
        folder = Folder(self._store.folder)
        with folder.reading(name):
            if (folder.place_of(name) / inputs.PART).exists():
                return inputs.why_stale(folder.place_of(name), self._settings(env), ignore)
        self._notice(
            f"The snapshot {name} does not say what {self._model.name} read, so new weights go "
            "unnoticed. Remove it with `ckptscope snapshot rm` to have one saved that does."
        )
        return None

    def _of_model(self) -> list[Snapshot]:
        """Its snapshots, whatever its settings were. Some names have no kind of machine."""
        pattern = rf"{re.escape(self._model.file_name)}-[0-9a-f]{{16}}(-[0-9a-f]{{8}})?-[0-9]+"
        names = Folder(self._store.folder).snapshot_names()
        ours = [name for name in names if re.fullmatch(pattern, name)]
        return self._store.snapshots(*ours) if ours else []

    def _remove(self, names: Iterable[str]) -> None:
        """If the store is in use, they are withdrawn, and a later sweep frees their space."""
        with suppress(Error, OSError):
            if chosen := [*names]:
                self._store.remove(*chosen, wait=0)


def pin_owners(pids: Iterable[int]) -> list[str]:
    """Return what stands, for `sweep`, for any pins that these processes are yet to write."""
    return [owner for pid in pids if (owner := pins.owner(pid))]


def sweep(folder: str, ended: Collection[str] = ()) -> None:
    """Free what nothing needs, having removed the pins of a server that has ended.

    `ended` has their names, or their `pin_owners`. Pins that a dump needs stay, and so do those of
    other processes that have exited, since CRIU may have dumped them.
    """
    with suppress(Error, OSError):
        store = Store(folder)
        gone = {*ended, *pins.owned_by(Folder(folder), ended)}
        store.remove(
            *(p.name for p in store.pins() if p.name in gone and p.state != "dumped"), wait=0
        )
