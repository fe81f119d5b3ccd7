"""Mistakes that no single value shows: settings that contradict each other, or this machine."""

import os
import re
from collections.abc import Iterator

from ckptscope.checkpoint.shim.preload import check_program
from ckptscope.errors import Error
from ckptscope.serving.config.placeholders import PORT
from ckptscope.serving.config.settings import Model

_ASKS_FOR_A_GPU = re.compile(
    r"(?<!\S)(?:(?:-ngl|--(?:n-)?gpu-layers)[ =](?!0\b)|--gpu-memory-utilization|--gpus\b"
    r"|--mem-fraction-static|--device[ =]cuda|\S*(?:vllm|sglang)(?:\.\S+)?(?!\S))"
)


def contradictions(model: Model, has_store: bool) -> Iterator[str]:
    name = model.name
    if not name.isprintable():
        yield "a model's name must be printable."
    if model.snapshot and not has_store:
        yield f"`{name}` has `snapshot`, which needs a `store` at the top level."
    if model.snapshot and model.swap == "restart":
        yield f"`{name}` has `snapshot`, which needs the checkpoint that `swap: restart` rules out."
    if model.cache == "drop" and not model.can_park:
        yield f"`{name}` has `cache: drop`, which needs `swap: direct`."
    edits = (model.strip_params, model.set_params, *model.variants.values())
    if any("model" in fields for fields in edits):
        yield f"`{name}` cannot set or strip the field `model`. Use `served_as`."
    for both in {*model.adapters} & {name, *model.aliases}:
        yield f"`{both}` cannot be both an adapter and a name of the base model."


def lacks_port(model: Model) -> str | None:
    if any(re.search(r"\$\{?PORT\b", word) for word in (*model.cmd, *model.env.values())):
        return None
    return f"`{model.name}` must listen on {PORT}. Put that in its `cmd` or `env`."


def seems_to_want_a_gpu(model: Model) -> bool:
    return bool(model.memory or _ASKS_FOR_A_GPU.search(" ".join(model.cmd)))


def obstacles(model: Model) -> Iterator[tuple[str, str]]:
    """What would keep its commands from running on this machine, each with its setting."""
    if not os.path.isdir(model.cwd):
        yield "cwd", f"{model.cwd} is not a folder."
        return
    for setting, words in (("cmd", model.cmd), ("stop_cmd", model.stop_cmd)):
        try:
            if words and re.match(r"\w+=", words[0]):
                yield setting, f"no shell runs it, so put {words[0].partition('=')[0]} under `env`."
            elif words:
                check_program(words, model.env.get("PATH"), model.cwd)
        except Error as error:
            yield setting, str(error)
