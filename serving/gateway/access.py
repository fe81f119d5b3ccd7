"""Who may use the gateway: its keys, and the web pages and host names that it trusts.

Without a key, loopback is no protection from a browser. Any page that it shows can send requests
there, and can read the answers by pointing its own host name at 127.0.0.1.
"""

import base64
import hmac
import ipaddress
import socket
from collections.abc import Iterable
from contextlib import suppress

from aiohttp import web

from ckptscope.serving.config import Config
from ckptscope.serving.exchange import Rejected

_OUR_NAMES = ("localhost", "host.docker.internal", "host.containers.internal")
_PRIVATE_DOMAINS = (".local", ".internal", ".svc", ".lan", ".home.arpa")  # nobody can register one
_PREFLIGHT_S = 600


def _raw(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        return ipaddress.ip_address(host)
    return None


def _any_of(given: Iterable[bytes], keys: list[bytes]) -> bool:
    return any(hmac.compare_digest(one, key) for one in given for key in keys)


def _is_from_another_site(request: web.Request) -> bool:
    """Whether a page of another origin made the request. Following a link does not count."""
    headers = request.headers
    site = headers.get("Sec-Fetch-Site")
    if origin := headers.get("Origin"):
        same = origin.partition("://")[2].lower() == headers.get("Host", "").lower()
        return not (same or site == "same-origin")
    is_link = request.method == "GET" and headers.get("Sec-Fetch-Dest") == "document"
    return site in ("cross-site", "same-site") and not is_link


def is_preflight(request: web.Request) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


class Access:
    def __init__(self, config: Config) -> None:
        self._clients = [*map(_raw, config.api_keys)]
        self._admins = [*map(_raw, config.admin_keys or config.api_keys)]
        self._origins = {*config.cors_origins}
        host = config.listen[0].lower()
        self._hosts = {*_OUR_NAMES, *config.allowed_hosts, host, socket.gethostname().lower()}
        self._on_loopback = (
            address.is_loopback if (address := _address(host)) else host in _OUR_NAMES
        )

    def has_our_key(self, request: web.Request) -> bool:
        keys = self._clients + self._admins
        return bool(keys) and _any_of(self._keys_in(request), keys)

    def admit(self, request: web.Request) -> None:
        """Raise `Rejected` unless the request may use the models."""
        if self.has_our_key(request):
            return
        if self._clients:
            raise Rejected("invalid_api_key", "Send the key as `Authorization: Bearer KEY`.")
        self._check_host(request)
        if _is_from_another_site(request) and not self._allowed_origin(request):
            raise self._foreign(request)

    def admit_operator(self, request: web.Request) -> None:
        """Raise `Rejected` unless the request may use the admin routes."""
        if not self._admins:
            self._check_host(request)
            if _is_from_another_site(request):
                raise Rejected("foreign_origin", "Another site's page needs a key for this.")
        elif not _any_of(given := self._keys_in(request), self._admins):
            if _any_of(given, self._clients):
                raise Rejected("admin_key_needed", "This needs one of the `admin_keys`.")
            raise Rejected("invalid_api_key", "Send the key as `Authorization: Bearer KEY`.")

    def preflight(self, request: web.Request) -> web.Response:
        """Answer a browser that asks whether a page may make a request. It sends no key."""
        if not self._allowed_origin(request):
            raise self._foreign(request)
        headers = {"Access-Control-Max-Age": str(_PREFLIGHT_S)}
        for kind, allowed in (("Method", "Methods"), ("Headers", "Headers")):
            asked = request.headers.get(f"Access-Control-Request-{kind}", "")
            if asked and asked.isascii():
                headers[f"Access-Control-Allow-{allowed}"] = asked
        if "Access-Control-Request-Private-Network" in request.headers:
            headers["Access-Control-Allow-Private-Network"] = "true"
        return web.Response(status=204, headers=headers)

    def share(self, request: web.Request, response: web.StreamResponse) -> None:
        """Let the page that made the request read the response, if its origin is allowed."""
        if self._origins:
            response.headers.add("Vary", "Origin")
            if origin := self._allowed_origin(request):
                response.headers["Access-Control-Allow-Origin"] = origin
                response.headers["Access-Control-Expose-Headers"] = "*"

    def _allowed_origin(self, request: web.Request) -> str | None:
        origin = request.headers.get("Origin", "")
        allowed = origin.isascii() and (origin.lower() in self._origins or "*" in self._origins)
        return origin if origin and allowed else None

    def _foreign(self, request: web.Request) -> Rejected:
        origin = request.headers.get("Origin", "another site")[:200]
        words = f"Pages of {origin!a} may not use this gateway. Add the origin to `cors_origins`."
        return Rejected("foreign_origin", words)

    def _keys_in(self, request: web.Request) -> list[bytes]:
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        keys = [_raw(request.headers.get("X-Api-Key", ""))]
        if scheme.lower() == "bearer":
            keys.append(_raw(token.strip()))
        # A browser sends a password unasked, also for another site's page.
        elif scheme.lower() == "basic" and not _is_from_another_site(request):
            with suppress(ValueError):
                keys.append(base64.b64decode(token).partition(b":")[2])
        return keys

    def _check_host(self, request: web.Request) -> None:
        host = request.headers.get("Host", "localhost").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        name = name.removesuffix(".")
        if name in self._hosts or "*" in self._hosts or name.endswith(".localhost"):
            return
        is_private = "." not in name or name.endswith(_PRIVATE_DOMAINS)
        if not (_address(name) or (is_private and not self._on_loopback)):
            raise Rejected(
                "foreign_host",
                f"This gateway has no key, and is not known as {name[:200]!a}. Give it a key, or "
                "add the name to `allowed_hosts`.",
            )
