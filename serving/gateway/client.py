"""Operating a gateway from another process. This needs only the standard library."""

import http.client
import json
import re
from contextlib import closing
from typing import Any
from urllib.parse import quote, urlsplit

from ckptscope.checkpoint.errors import Unreachable
from ckptscope.errors import Error, UsageError

_CONNECT_S = 10
_READ_S = 60  # a load, an unload or a reload has the gateway's own deadlines instead
_LARGEST_ANSWER = 64 << 20
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class GatewayError(Error):
    """What a gateway said in refusal, with the code that it gave."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


class GatewayClient:
    """It follows no redirect and uses no proxy, so the key goes only to `url`."""

    def __init__(self, url: str, key: str | None = None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host, port = parts.hostname, parts.port
            if not host or parts.username or parts.query or not re.fullmatch("[!-~]*", parts.path):
                raise ValueError
            kind = _CONNECTIONS[parts.scheme]
            self._connection = kind(host, port or kind.default_port, timeout=_CONNECT_S)
        except (ValueError, KeyError, http.client.InvalidURL):
            raise UsageError("that is not a URL such as http://127.0.0.1:8080") from None
        if key and not key.strip().isprintable():
            raise Error("The key has a character that no header can carry. Check its variable.")
        self._url, self._root = url, parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"Authorization": f"Bearer {key.strip()}".encode()} if key else {}

    def models(self) -> dict[str, dict[str, Any]]:
        """Return each model's status, by its name."""
        return dict(self._json("GET", "/status", "models")["models"])

    def load(self, name: str) -> dict[str, Any]:
        return self._json("POST", self._about(name, "load"), "state")

    def unload(self, name: str) -> dict[str, Any]:
        return self._json("POST", self._about(name, "unload"), "state")

    def log(self, name: str) -> str:
        return self._ask("GET", self._about(name, "log")).decode(errors="replace")

    def reload(self) -> dict[str, Any]:
        """Return the names that were `added`, `removed` and `changed`."""
        return self._json("POST", "/admin/reload", "changed")

    def _about(self, name: str, action: str) -> str:
        if not name:
            raise UsageError("the model's name is empty")
        return f"/admin/models/{quote(name, '', errors='surrogateescape')}/{action}"

    def _stranger(self, what: str) -> Error:
        return Error(f"{self._url} gave {what}, so it is no gateway of ours. Check the URL.")

    def _json(self, method: str, path: str, expected: str) -> dict[str, Any]:
        if expected not in (answer := _object_in(self._ask(method, path))):
            raise self._stranger("another kind of answer")
        return answer

    def _ask(self, method: str, path: str) -> bytes:
        try:
            with closing(self._connection) as connection:
                connection.connect()
                connection.sock.settimeout(_READ_S if method == "GET" else None)
                connection.request(method, self._root + path, headers=self._headers)
                response = connection.getresponse()
                body = response.read(_LARGEST_ANSWER)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            why = getattr(error, "strerror", None) or error
            raise Unreachable(
                f"No answer from {self._url}: {why}. Check that `ckptscope serve` runs there.",
                options=("url",),
            ) from None
        if response.status == 200:
            return body
        refusal = _object_in(body).get("error")
        if not (isinstance(refusal, dict) and refusal.keys() >= {"message", "code"}):
            raise self._stranger(f"status {response.status}")
        raise GatewayError(str(refusal["message"]), str(refusal["code"]))


def _object_in(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
