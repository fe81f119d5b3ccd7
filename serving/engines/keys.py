"""The key that guards a server's own port, so that nobody can go round the gateway."""

import json
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ckptscope.errors import Error
from ckptscope.files import replacing
from ckptscope.serving.config import Model
from ckptscope.serving.engines.known import Engine, identify

RANDOM_KEY = re.compile("ckpt-[0-9a-f]{48}")

_KEY_FLAG = re.compile(r"--api[-_]key")


class KeySetup(NamedTuple):
    """The key to send to a server, and what to add to its start so that it asks for that."""

    key: str | None = None
    words: Sequence[str] = ()
    variables: Mapping[str, str] = {}


def choose(model: Model, environment: Mapping[str, str], file: Path) -> KeySetup:
    """Return the model's `api_key`, or a random one for a known engine that was given none.

    Where it can, the key goes by that `file`. Any user may read an argument, and vLLM compiles its
    kernels anew for each value of its variable.
    """
    engine = identify(model.cmd)
    if model.api_key == "" or not engine or _has_own_key(engine, model, environment):
        return KeySetup(model.api_key or None)
    key = model.api_key or f"ckpt-{secrets.token_hex(24)}"
    if engine.reads_config and _can_add_config(model.cmd):
        with suppress(Error, OSError):  # a full disk must not stop a start
            with replacing(file) as output:
                output.write(json.dumps({"api-key": key}).encode())
            return KeySetup(key, words=("--config", str(file)))
    if engine.key_variable:
        return KeySetup(key, variables={engine.key_variable: key})
    return KeySetup(key, words=(f"--api-key={key}",))


def _config_files(words: Sequence[str]) -> list[str]:
    files = [word.partition("=")[2] for word in words if word.startswith("--config=")]
    return files + [second for first, second in pairwise([*words, ""]) if first == "--config"]


def _can_add_config(words: Sequence[str]) -> bool:
    """The engines take only one. With it, `vllm serve` wants its model named first."""
    after_serve = [second for first, second in pairwise(words) if first == "serve"]
    return not _config_files(words) and not any(
        word.startswith("-") and not word.startswith("--model") for word in after_serve
    )


def _has_own_key(engine: Engine, model: Model, environment: Mapping[str, str]) -> bool:
    if environment.get(engine.key_variable or "") or any(map(_KEY_FLAG.match, model.cmd)):
        return True
    paths = [Path(model.cwd, file) for file in _config_files(model.cmd)]
    readable = (path for path in paths if path.is_file() and os.access(path, os.R_OK))
    return any(re.search(rb"(?m)^api[-_]key\s*:", path.read_bytes()) for path in readable)
