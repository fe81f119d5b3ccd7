"""The engines that we recognise by their commands."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Engine(NamedTuple):
    name: str
    programs: tuple[str, ...]
    modules: tuple[str, ...] = ()  # for `python -m`
    key_variable: str | None = None  # from which it takes its API key; without one, `--api-key`
    reads_config: bool = False  # whether `--config` names a YAML file of further arguments
    variables: Mapping[str, str] = {}  # that it gets unless they are set


ENGINES = (
    Engine("llama.cpp", ("llama-server",), key_variable="LLAMA_API_KEY"),
    Engine(
        "vLLM",
        ("vllm",),
        ("vllm.entrypoints.cli.main", "vllm.entrypoints.openai.api_server"),
        "VLLM_API_KEY",
        reads_config=True,
    ),
    Engine(
        "SGLang",
        ("sglang",),
        ("sglang.launch_server",),
        reads_config=True,
        # Or each /health takes a second, and makes a token for which it takes its cache back.
        variables={"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0"},
    ),
)


def identify(words: Sequence[str]) -> Engine | None:
    """Return the engine that the command itself runs. What a script or a container runs is not
    known, nor whether a variable or a further argument would reach it."""
    program, module = os.path.basename(words[0]), None
    if re.fullmatch(r"python[0-9.]*", program):
        rest = list(words[1:])
        while rest and re.fullmatch("-[BEIOPSsu]+", rest[0]):
            del rest[0]
        program = os.path.basename(rest[0]) if rest else ""
        module = rest[1] if rest[:1] == ["-m"] and rest[1:] else None
    return next((one for one in ENGINES if program in one.programs or module in one.modules), None)
