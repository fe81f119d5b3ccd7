"""The headers that a proxy passes on, drops and rewrites, in both directions."""

import re

from aiohttp import web

from ckptscope.serving.exchange import Headers, Reply
from ckptscope.serving.gateway import bodies

_OF_ONE_HOP = {
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
}
_OF_THE_BODY_AS_SENT = {"host", "content-length", "expect"}
_OF_A_KEY = {"authorization", "x-api-key"}
# A server believes these from loopback, so they must be ours and not the client's.
_OF_THE_WAY_HERE = ("forwarded", "x-forwarded-", "x-real-ip")
_OF_CORS = ("access-control-",)  # some engines allow every origin
_LOCAL = r"(?:https?:)?//(?:127\.0\.0\.1|localhost|0\.0\.0\.0)"


def _end_to_end(headers: Headers, dropped: set[str], beginnings: tuple[str, ...]) -> Headers:
    named = ",".join(value for name, value in headers if name.lower() == "connection")
    dropped = {*_OF_ONE_HOP, *dropped, *map(str.strip, named.lower().split(","))}
    return [
        (name, value)
        for name, value in headers
        if (lower := name.lower()) not in dropped and not lower.startswith(beginnings)
    ]


def for_server(request: web.Request, prefix: str, has_our_key: bool) -> Headers:
    """The client's headers without our key. The answer is asked for plain, so that its tokens can
    be counted: compression gains nothing on loopback."""
    dropped = {*_OF_THE_BODY_AS_SENT, *(_OF_A_KEY if has_our_key else ())}
    if request.method == "POST":
        dropped.add("accept-encoding")
    if not bodies.stays_encoded(request):
        dropped.add("content-encoding")
    headers = _end_to_end(list(request.headers.items()), dropped, _OF_THE_WAY_HERE)
    ours = {"For": request.remote, "Host": request.headers.get("Host"), "Prefix": prefix}
    return headers + [(f"X-Forwarded-{name}", value) for name, value in ours.items() if value]


def _through_us(location: str, port: int, prefix: str) -> str:
    """A link to the server's own port or root has to go through the gateway instead."""
    if own := re.match(rf"{_LOCAL}:{port}(?![^/?#])/*", location):
        location = "/" + location[own.end() :]
    is_rooted = re.match("/(?!/)", location) and not location.startswith(f"{prefix}/")
    return prefix + location if is_rooted else location


def for_client(reply: Reply, prefix: str) -> Headers:
    return [
        (name, _through_us(value, reply.port, prefix))
        if name.lower() in ("location", "content-location")
        else (name, value)
        for name, value in _end_to_end(reply.headers, set(), _OF_CORS)
    ]
