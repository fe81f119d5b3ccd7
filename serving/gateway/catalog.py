"""/v1/models, with the fields of both OpenAI's list and Anthropic's."""

import time
from collections.abc import Mapping
from typing import Any

from ckptscope.serving.config import Model

_CREATED = int(time.time())
_FIXED = {
    "object": "model",
    "type": "model",
    "owned_by": "ckptscope",
    "created": _CREATED,
    "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(_CREATED)),
}


def entry(name: str, model: Model, rows: Mapping[str, Any]) -> dict[str, Any]:
    """`rows` are the status of each model."""
    given = {
        "name": model.title,
        "description": model.description,
        "meta": model.metadata,
        "parent": name in model.adapters and model.name,
    }
    shown = {"display_name": model.title or name, "state": rows[model.name]["state"]}
    return {"id": name, **_FIXED, **shown, **{key: value for key, value in given.items() if value}}


def listing(entries: list[dict[str, Any]]) -> dict[str, Any]:
    first, last = (entries[0]["id"], entries[-1]["id"]) if entries else (None, None)
    page = {"has_more": False, "first_id": first, "last_id": last}
    return {"object": "list", "data": entries, **page}
