"""The YAML file that describes the models, read and checked. Every complaint names its line."""

import difflib
import hashlib
import json
import math
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ckptscope.errors import Error, UsageError
from ckptscope.text import MIB, parse_size, printable

PORT = "${PORT}"
KEY_VARIABLE = "CKPTSCOPE_API_KEY"


@dataclass(frozen=True)
class Model:
    """One server and how to treat it. docs/serving.md describes each field."""

    name: str
    cmd: tuple[str, ...]
    ready: str = "/health"
    ttl: float = math.inf
    stop_after: float = math.inf
    start_timeout: float = 600
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str = "."
    aliases: tuple[str, ...] = ()
    served_as: str | None = None
    memory: int | None = None
    gpus: int | tuple[int, ...] = 1
    concurrency: int | None = None
    pin: bool = False
    resident: bool = False
    preload: bool = False
    swap: str = "direct"
    park: bool = True
    keep: bool = True
    snapshot: bool = False

    @property
    def gpu_count(self) -> int:
        return self.gpus if isinstance(self.gpus, int) else len(self.gpus)

    @property
    def is_wanted(self) -> bool:
        """Whether it belongs on the GPU even while nobody asks for it."""
        return self.pin or self.resident

    @property
    def starts_unasked(self) -> bool:
        return self.is_wanted or self.preload

    @property
    def can_park(self) -> bool:
        return self.swap == "direct"

    @property
    def fingerprint(self) -> str:
        """A digest of the settings that a running server cannot change."""
        fixed = self.cmd, dict(self.env), self.cwd, self.gpus, self.swap, self.keep
        return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def file_name(self) -> str:
        """A name for its files that is safe in any folder and unlike any other model's."""
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:8]
        return f"{re.sub(r'[^A-Za-z0-9]+', '-', self.name).strip('-')[:48] or 'model'}-{digest}"


@dataclass(frozen=True)
class Config:
    """The whole file. docs/serving.md describes each field."""

    path: Path
    models: Mapping[str, Model]
    listen: tuple[str, int] = ("127.0.0.1", 8080)
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    store: str | None = None
    host_ram: int | None = None
    headroom: int | None = None
    turn: float | None = None
    max_body: int = 32 * MIB
    max_queue: int = 1024
    max_wait: float = 900
    drain: float = 30


def parse_address(text: str) -> tuple[str, int]:
    """Split `HOST:PORT`. An IPv6 host stands in brackets, and no host means loopback."""
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 1 << 16):
        raise UsageError(f"{text!r} is not an address. Write one such as 127.0.0.1:8080.")
    return host.strip("[]") or "127.0.0.1", int(port)


class _Mistake(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(problem)
        self.line = node.start_mark.line + 1


def _text(node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise _Mistake(node, "one value is needed here, not a list or a mapping.")
    if not node.value.isprintable() and re.search("[\0\ud800-\udfff]", node.value):
        raise _Mistake(node, "the value has a character that no program can be given.")
    return str(node.value)


def _filled(node: yaml.Node) -> str:
    if not (text := _text(node)).strip() or node.tag.endswith(":null"):
        raise _Mistake(node, "the value is missing.")
    return text


def _expand(node: yaml.Node, text: str) -> str:
    """Put the environment's values in place of `${NAME}`. `${PORT}` waits for the start."""

    def value(match: re.Match[str]) -> str:
        if match[0].startswith("$$"):
            return match[0][1:]
        if match[0] == PORT:
            return PORT
        if match[1] not in os.environ:
            raise _Mistake(node, f"{match[0]} is not set. Set it, or write ${match[0]} to keep it.")
        return os.environ[match[1]]

    if re.fullmatch(r"\S*\$PORT\b\S*", text):  # with spaces, it may be a script for `sh -c`
        raise _Mistake(node, f"no shell reads this, so $PORT would stay as it is. Write {PORT}.")
    return re.sub(r"\$?\$\{(\w+)\}", value, text)


def _expanded(node: yaml.Node) -> str:
    if not (text := _expand(node, _filled(node))):
        raise _Mistake(node, f"{node.value} is empty.")
    return text


def _items(node: yaml.Node) -> list[yaml.Node]:
    return list(node.value) if isinstance(node, yaml.SequenceNode) else [node]


def _pairs(node: yaml.Node, depth: int = 0) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """The key and value nodes of a mapping by name, with those that `<<` merges in."""
    if not isinstance(node, yaml.MappingNode) or depth > 16:
        raise _Mistake(node, "`name: value` lines are needed here.")
    merged, own = {}, {}
    for key, value in node.value:
        if key.tag.endswith(":merge"):
            for source in reversed(_items(value)):
                merged.update(_pairs(source, depth + 1))
        elif (name := _filled(key)) in own:
            raise _Mistake(key, f"`{name}` is given twice.")
        else:
            own[name] = key, value
    return merged | own


def _flag(node: yaml.Node) -> bool:
    if not node.tag.endswith(":bool"):
        raise _Mistake(node, f"{_text(node)!r} is neither true nor false.")
    return _text(node).lower() in ("true", "yes", "on")


def _seconds(node: yaml.Node) -> float:
    if not (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smh]?)", _text(node))):
        raise _Mistake(node, f"{node.value!r} is not a time. Write one such as 300, 0.5 or 5m.")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def _limit(node: yaml.Node) -> float:
    """A time after which something happens, where 0 means never."""
    return _seconds(node) or math.inf


def _whole(node: yaml.Node, least: int = 1) -> int:
    if not re.fullmatch("[0-9]{1,9}", _text(node)) or int(node.value) < least:
        raise _Mistake(node, f"{node.value!r} is not a whole number of {least} or more.")
    return int(node.value)


def _size(node: yaml.Node) -> int:
    return parse_size(_text(node))


def _command(node: yaml.Node) -> tuple[str, ...]:
    if isinstance(node, yaml.SequenceNode):
        words = [_text(item) for item in node.value]
    else:
        try:
            uncommented = re.sub(r"(?m)^[ \t]*#.*\n?", "", _filled(node))
            words = shlex.split(uncommented.replace("\\\n", " "))
        except ValueError as error:
            raise _Mistake(node, f"the command cannot be split into words: {error}.") from None
    if not words:
        raise _Mistake(node, "the command is empty.")
    return tuple(_expand(node, word) for word in words)


def _url_path(node: yaml.Node) -> str:
    if not re.fullmatch("/[!-~]*", _text(node)):
        raise _Mistake(node, f"{node.value!r} is not a path such as /health.")
    return str(node.value)


def _environment(node: yaml.Node) -> dict[str, str]:
    found = {}
    for name, (key, value) in _pairs(node).items():
        if name == "CUDA_VISIBLE_DEVICES" and _text(value):
            raise _Mistake(key, "the scheduler sets this one. Name the GPUs with `gpus: [0, 1]`.")
        if "=" in name:
            raise _Mistake(key, f"{name!r} cannot name a variable.")
        found[name] = _expand(value, _text(value))
    return found


def _gpus(node: yaml.Node) -> int | tuple[int, ...]:
    if not isinstance(node, yaml.SequenceNode):
        return _whole(node, least=0)
    numbers = tuple(_whole(item, least=0) for item in node.value)
    if len(set(numbers)) < len(numbers):
        raise _Mistake(node, "a GPU is named twice.")
    return numbers


def _swap(node: yaml.Node) -> str:
    if _text(node) not in ("direct", "staging", "restart"):
        raise _Mistake(node, f"{node.value!r} is not one of direct, staging and restart.")
    return str(node.value)


_Readers = Mapping[str, Callable[[yaml.Node], Any]]
_MODEL: _Readers = {
    "cmd": _command,
    "ready": _url_path,
    "ttl": _limit,
    "stop_after": _limit,
    "start_timeout": _limit,
    "env": _environment,
    "cwd": _expanded,
    "aliases": lambda node: tuple(map(_filled, _items(node))),
    "served_as": _expanded,
    "memory": _size,
    "gpus": _gpus,
    "concurrency": _whole,
    "swap": _swap,
    **dict.fromkeys(("pin", "resident", "preload", "park", "keep", "snapshot"), _flag),
}
_TOP: _Readers = {
    "models": _pairs,
    "defaults": lambda node: _read(node, _MODEL),
    "listen": lambda node: parse_address(_expanded(node)),
    "api_keys": lambda node: tuple(map(_expanded, _items(node))),
    "store": _expanded,
    **dict.fromkeys(("host_ram", "headroom", "max_body"), _size),
    **dict.fromkeys(("turn", "drain"), _seconds),
    "max_queue": _whole,
    "max_wait": _limit,
}


def _read(node: yaml.Node, readers: _Readers) -> dict[str, Any]:
    values = {}
    for name, (key, value) in _pairs(node).items():
        if name not in readers:
            near = difflib.get_close_matches(name, readers, 1)
            hint = f"Did you mean `{near[0]}`?" if near else f"There are: {', '.join(readers)}."
            raise _Mistake(key, f"there is no setting `{name}` here. {hint}")
        try:
            values[name] = readers[name](value)
        except UsageError as error:
            raise _Mistake(value, str(error)) from None
    return values


def _model(key: yaml.Node, values: dict[str, Any], has_store: bool) -> Model:
    name = _text(key)
    if not name.isprintable():
        raise _Mistake(key, "a model's name must be printable.")
    if "cmd" not in values:
        raise _Mistake(key, f"`{name}` needs a `cmd`, the command that starts its server.")
    model = Model(name, **values)
    if not any(re.search(r"\$\{?PORT\b", word) for word in (*model.cmd, *model.env.values())):
        raise _Mistake(key, f"`{name}` must listen on {PORT}. Put that in its `cmd` or `env`.")
    if model.snapshot and not has_store:
        raise _Mistake(key, f"`{name}` has `snapshot`, which needs a `store` at the top level.")
    if model.snapshot and model.swap == "restart":
        raise _Mistake(key, f"`{name}` has `snapshot`, which needs the checkpoint that `swap: "
                       "restart` rules out.")  # fmt: skip
    return model


def _config(path: Path, root: yaml.Node) -> Config:
    top = _read(root, _TOP)
    if not top.get("models"):
        raise _Mistake(root, "it lists no `models`.")
    defaults, models, taken = top.pop("defaults", {}), {}, set(top["models"])
    for name, (key, node) in top.pop("models").items():
        own = _read(node, _MODEL)
        values = defaults | own | {"env": defaults.get("env", {}) | own.get("env", {})}
        values["cwd"] = os.path.abspath(os.path.expanduser(values.get("cwd", ".")))
        models[name] = _model(key, values, "store" in top)
        for alias in models[name].aliases:
            if alias in taken:
                raise _Mistake(key, f"the alias `{alias}` already names a model.")
            taken.add(alias)
    if "store" in top:
        top["store"] = os.path.abspath(os.path.expanduser(top["store"]))
    if api_key := os.environ.get(KEY_VARIABLE):
        top["api_keys"] = (*top.get("api_keys", ()), api_key)
    return Config(path.resolve(), models, **top)


def load(path: Path) -> Config:
    """Read the file at `path`, or raise an `Error` that names the line at fault."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Name a YAML file of models.") from None
    line = 1
    try:
        if root := yaml.compose(raw, yaml.SafeLoader):
            return _config(path, root)
        problem = "it lists no `models`."
    except _Mistake as mistake:
        line, problem = mistake.line, str(mistake)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"this is not YAML: {error.problem}."
        if error.context_mark and error.context_mark.line + 1 != line:
            problem = f"{problem[:-1]}, {error.context} from line {error.context_mark.line + 1}."
    except yaml.reader.ReaderError as error:
        line, problem = raw[: error.position].count(b"\n") + 1, "this is not text."
    except RecursionError:
        problem = "it is nested too deeply."
    raise Error(f"{path}, line {line}: {printable(problem)}")
