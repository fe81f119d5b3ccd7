"""Times, sizes, keys and the other values of the file, read from their text.

Each reader raises a `ValueError` that says what to write instead.
"""

import math
import os
import re
from typing import Any, NamedTuple

import yaml

from ckptscope.errors import UsageError
from ckptscope.serving.config.document import Items, Pairs, Text, Value, is_null, items
from ckptscope.serving.config.placeholders import Scope, at_home
from ckptscope.text import MIB, parse_size

MOST_REPLICAS = 256
_UNITS_S = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AMOUNT = r"[0-9]{1,9}(?:\.[0-9]+)?"
_PART_OF_A_TIME = rf"({_AMOUNT}) ?(ms|sec|min|[smhd]) ?"
_FLAGS = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
# What shells, templates and manuals write where a secret is to go.
_STANDS_FOR_A_KEY = r"\$[A-Za-z_][\w.:]*|.*(\$\{|\$\(|\{\{).*|%\w+%|<.*>|\{[\w.]+\}|`.*`"


class Replicas(NamedTuple):
    """`min` are kept running while there is room. The others follow the queue."""

    min: int = 0
    max: int = 1


def parse_address(text: str) -> tuple[str, int]:
    """Split `HOST:PORT`. An IPv6 host stands in brackets, and no host means loopback."""
    host, _, port = text.rpartition(":")
    if "/" in host or not (re.fullmatch("[0-9]{1,5}", port) and int(port) < 1 << 16):
        raise UsageError(f"{text!r} is not an address. Write one such as 127.0.0.1:8080.")
    return host.strip("[]") or "127.0.0.1", int(port)


def passable(text: str) -> str:
    if re.search("[\0\ud800-\udc7f\udd00-\udfff]", text):
        raise ValueError("the value has a character that no program can be given.")
    return text


def _scalar(value: Value) -> Text:
    if not isinstance(value, Text):
        raise ValueError("one value is needed here, not a list or a mapping.")
    return value


def read_prose(value: Value, scope: Scope) -> str:
    return "" if is_null(value) else passable(scope.expand(_scalar(value)))


def read_text(value: Value, scope: Scope) -> str:
    """One value that is not empty, with its placeholders filled in."""
    if not _scalar(value).strip() or is_null(value):
        raise ValueError("the value is missing.")
    if not (found := read_prose(value, scope)).strip():
        raise ValueError(f"{value} is empty.")
    return found


def read_names(value: Value, scope: Scope) -> tuple[str, ...]:
    names = tuple(read_text(item, scope) for item in items(value))
    if not all(map(str.isprintable, names)):
        raise ValueError("a name must be printable, and have no special space.")
    if isinstance(value, Text) and ", " in value:
        raise ValueError(f"a list stands in brackets. Write [{value}].")
    return names


def read_flag(value: Value, scope: Scope) -> bool:
    if (word := read_text(value, scope)).lower() not in _FLAGS:
        raise ValueError(f"{word!r} is neither true nor false.")
    return _FLAGS[word.lower()]


def read_seconds(value: Value, scope: Scope) -> float:
    if re.fullmatch(_AMOUNT, word := read_text(value, scope)):
        return float(word)
    if not re.fullmatch(f"(?:{_PART_OF_A_TIME})+", word):
        raise ValueError(f"{word!r} is not a time. Write one such as 300, 0.5, 5m or 1h30m.")
    return sum(float(count) * _UNITS_S[unit] for count, unit in re.findall(_PART_OF_A_TIME, word))


def read_limit(value: Value, scope: Scope) -> float:
    """A time after which something happens, where 0 means never."""
    return math.inf if value == "never" else read_seconds(value, scope) or math.inf


def read_whole(value: Value, scope: Scope, least: int | None = 1) -> int:
    word = read_text(value, scope)
    if not re.fullmatch("[-+]?[0-9]{1,9}", word) or (least is not None and int(word) < least):
        bound = "" if least is None else f" of {least} or more"
        raise ValueError(f"{word!r} is not a whole number{bound}.")
    return int(word)


def read_size(value: Value, scope: Scope, least_bare: int = MIB) -> int:
    found = parse_size(word := read_text(value, scope))
    if found < least_bare and not word[-1].isalpha():
        raise ValueError(f"{word} would be bytes. Give its unit, as in {word}MiB or {word}GiB.")
    return found


def read_folder(value: Value, scope: Scope) -> str:
    written = scope.refuse_unbraced(scope.with_macros(_scalar(value)))
    if not written.strip() or is_null(value) or not (found := scope.with_variables(written)):
        raise ValueError("the value is missing.")
    return os.path.abspath(os.path.expanduser(passable(found)))


def read_url_path(value: Value, scope: Scope) -> str:
    if not re.fullmatch("/[!-~]*|none", word := read_text(value, scope)):
        raise ValueError(f"{word!r} is not a path such as /health.")
    return "" if word == "none" else word


def read_environment(value: Value, scope: Scope) -> dict[str, str]:
    if not isinstance(value, Pairs):
        raise ValueError("`name: value` lines are needed here.")
    found = {}
    for name, each in value.items():
        written = at_home(scope.refuse_unbraced(scope.with_macros(_scalar(each))))
        found[passable(str(name))] = passable(scope.with_variables(written))
        if name == "CUDA_VISIBLE_DEVICES" and found[name]:
            scope.problems.append(f"the scheduler sets {name}. Name the GPUs with `gpus: [0, 1]`.")
        if "=" in name:
            scope.problems.append(f"{name.partition('=')[0]}= cannot name a variable.")
    return found


def read_gpus(value: Value, scope: Scope) -> int | tuple[int, ...]:
    if not isinstance(value, Items):
        return 0 if value == "none" else read_whole(value, scope, least=0)
    numbers = tuple(read_whole(item, scope, least=0) for item in value)
    if len(set(numbers)) < len(numbers):
        raise ValueError("a GPU is named twice.")
    return numbers


def read_replicas(value: Value, scope: Scope) -> Replicas:
    if not isinstance(value, Pairs):
        least = most = read_whole(value, scope)
    elif "max" in value and value.keys() <= {"min", "max"}:
        least = read_whole(value["min"], scope, least=0) if "min" in value else 0
        most = read_whole(value["max"], scope, least=max(least, 1))
    else:
        raise ValueError("write a number, or `{min: 1, max: 4}`.")
    if most > MOST_REPLICAS:
        raise ValueError(f"a model can have at most {MOST_REPLICAS} replicas.")
    return Replicas(least, most)


def checked_key(key: str) -> str:
    """Return a key that a client could send. No complaint repeats it."""
    if re.fullmatch(_STANDS_FOR_A_KEY, key := key.strip()):
        raise ValueError("this key looks like a placeholder. Write a variable as ${NAME}.")
    if not key or re.search("[\0-\x1f\x7f]", key):
        raise ValueError("this key is blank, or has a character that no header can carry.")
    return key


def read_key(value: Value, scope: Scope) -> str:
    if _scalar(value).kind == "bool":
        raise ValueError("a key is needed here. Write a variable as ${NAME}.")
    scope.variables.clear()
    key = checked_key(read_text(value, scope))
    scope.secrets |= scope.variables
    return key


def read_servers_key(value: Value, scope: Scope) -> str:
    """`false` says that the server is to have no key, not even one of our making."""
    return (
        ""
        if _scalar(value).kind == "bool" and not read_flag(value, scope)
        else read_key(value, scope)
    )


def read_origin(value: Value, scope: Scope) -> str:
    word = read_text(value, scope).lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[][a-z0-9_.:-]+", word):
        raise ValueError(f"{word!r} is not an origin such as https://chat.example.com, nor '*'.")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", word)


def read_host(value: Value, scope: Scope) -> str:
    if not re.fullmatch(r"\*|[a-z0-9_.-]+", word := read_text(value, scope).lower()):
        raise ValueError(f"{word!r} is not a host's name such as llm.example.com, nor '*'.")
    return word


def _json(value: Value, scope: Scope) -> Any:
    """A value for a JSON body. A placeholder that stands alone has the type of its text."""
    if isinstance(value, Pairs):
        return {str(name): _json(each, scope) for name, each in value.items()}
    if isinstance(value, Items):
        return [_json(each, scope) for each in value]
    found = scope.expand(value)
    is_typed = value.kind != "str" or re.fullmatch(r"\$\{[^{}]+\}", value)
    if is_null(value) or (is_typed and found.lower() in ("true", "false")):
        return yaml.safe_load(found.lower())
    if is_typed and re.fullmatch(r"[-+]?[0-9]{1,18}", found):
        return int(found)
    if is_typed and re.fullmatch(r"[-+]?[0-9]*\.[0-9]+([eE][-+]?[0-9]{1,2})?", found):
        return float(found)
    return _FLAGS[found.lower()] if value.kind == "bool" else found


def read_json_object(value: Value, scope: Scope) -> Any:
    if not isinstance(value, Pairs):
        raise ValueError("`name: value` lines are needed here.")
    return _json(value, scope)


def read_objects_by_name(value: Value, scope: Scope) -> dict[str, Any]:
    if not isinstance(value, Pairs):
        raise ValueError("`name: value` lines are needed here.")
    return {read_text(name, scope): read_json_object(each, scope) for name, each in value.items()}
