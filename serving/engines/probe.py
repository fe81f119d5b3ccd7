"""A real request, by which a replica shows that it still computes what its original did."""

import http.client
import json
from contextlib import closing
from typing import Any

_PROMPT = "Hello"  # too short for a prefix cache, which could change the arithmetic


def _ask(port: int, key: str | None, patience_s: float, path: str, body: object = None) -> Any:
    headers = {"Content-Type": "application/json", "Connection": "close"}
    headers |= {"Authorization": f"Bearer {key}"} if key else {}
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=patience_s)) as connection:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        connection.request(method, path, content, {k: v.encode() for k, v in headers.items()})
        return json.loads(connection.getresponse().read(1 << 20))


def first_token(port: int, key: str | None, patience_s: float) -> str | None:
    """Return the likeliest token after a fixed prompt, or None if the server gives none."""
    try:
        name = _ask(port, key, patience_s, "/v1/models")["data"][0]["id"]
        request = {"model": name, "prompt": _PROMPT, "max_tokens": 1, "temperature": 0}
        return str(_ask(port, key, patience_s, "/v1/completions", request)["choices"][0]["text"])
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
        return None
