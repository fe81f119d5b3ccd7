"""Which requests belong together, so that they reach the replica that has their cache or state."""

import hashlib
import json
import re
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

_SESSION_HEADERS = ("X-Session-Id", "X-Conversation-Id", "Session-Id")
_INSTRUCTIONS = ("system", "developer")
_PROMPT_START = 256  # characters
_REMEMBERED = 100_000
_RESPONSE_PATH = re.compile(r"/v1/responses/([\w-]+)(?:/\w+)?")


def key_of(headers: Mapping[str, str], fields: dict[str, Any]) -> str | None:
    """A client may name its conversation. Otherwise it is known by how it began."""
    known_by: Any = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    known_by = known_by or fields.get("prompt_cache_key") or _beginning(fields)
    if not known_by:
        return None
    try:
        return hashlib.sha256(json.dumps(known_by).encode()).hexdigest()[:16]
    except RecursionError:
        return None


def _beginning(fields: dict[str, Any]) -> object:
    turns = fields.get("messages") or fields.get("input") or fields.get("prompt")
    if isinstance(turns, str):
        return turns[:_PROMPT_START]
    for turn in turns if isinstance(turns, list) else ():
        if not isinstance(turn, dict):
            break
        if turn.get("role") not in _INSTRUCTIONS:
            return turn.get("content")
    return None


class Owner(NamedTuple):
    model: str
    conversation: str | None


class Responses:
    """Where the latest answers of OpenAI's Responses API are kept, since a request for one names
    only its id."""

    def __init__(self) -> None:
        self._owners: OrderedDict[str, Owner] = OrderedDict()

    @staticmethod
    def named_by(path: str, fields: dict[str, Any]) -> str | None:
        """The id of the earlier answer that a request is about."""
        if isinstance(earlier := fields.get("previous_response_id"), str):
            return earlier if re.fullmatch(r"[\w-]{1,200}", earlier, re.ASCII) else None
        found = _RESPONSE_PATH.fullmatch(path.partition("?")[0])
        return found[1] if found else None

    def get(self, response_id: str | None) -> Owner | None:
        return self._owners.get(response_id) if response_id else None

    def remember(self, response_id: str, owner: Owner) -> None:
        self._owners[response_id] = owner
        if len(self._owners) > _REMEMBERED:
            self._owners.popitem(last=False)
