"""The file's JSON schema, with which editors complete and check it."""

import math
from typing import Any

from pydantic import TypeAdapter

from ckptscope.serving.config.settings import Config

_MACROS = {
    "description": "Texts that ${NAME} stands for.",
    "type": "object",
    "additionalProperties": {"type": ["string", "number", "boolean"]},
}


def json_schema() -> dict[str, Any]:
    """Return the schema. It has our own names for the settings, and not llama-swap's."""
    top = TypeAdapter(Config).json_schema()
    model = top["$defs"]["Model"]
    for kind in (top, model):
        for setting in kind["properties"].values():
            setting.pop("title", None)
            default = setting.get("default")
            if not isinstance(default, str | int | float) or default in (math.inf, ""):
                setting.pop("default", None)
        kind["properties"]["macros"] = _MACROS
        kind |= {"additionalProperties": False, "patternProperties": {"^x-": {}}, "required": []}
    top["properties"]["defaults"] = {
        "description": "Settings for every model that does not give them itself.",
        "$ref": "#/$defs/Model",
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **top,
        "title": "ckptscope serve",
        "required": ["models"],
    }
