"""Which model a request is for, and what is passed on to its server."""

import email.parser
import json
import re
from collections.abc import Mapping
from urllib.parse import unquote, unquote_plus

from aiohttp import web
from multidict import CIMultiDict

from ckptscope.serving.config import Model
from ckptscope.serving.exchange import Call, Headers, Rejected

PREFIX = "/upstream/"
_OF_ONE_HOP = (
    *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "transfer-encoding", "upgrade"),
)
# The body has been read and decoded, and is sent afresh.
_OF_THE_BODY_AS_SENT = ("host", "content-length", "content-encoding", "expect")
_OF_OUR_KEY = ("authorization", "x-api-key")
_NAMES_SHOWN = 10
_MOST_FIELDS, _FIELD_BYTES = 256, 4096


def _end_to_end(headers: Headers, *others: str) -> Headers:
    """Return the headers without those of one connection, and without the `others`."""
    listed = ",".join(CIMultiDict(headers).getall("Connection", ())).lower().split(",")
    dropped = {*_OF_ONE_HOP, *others, *map(str.strip, listed)}
    return [(name, value) for name, value in headers if name.lower() not in dropped]


def answer_headers(request: web.Request, call: Call, headers: Headers) -> Headers:
    """Return a server's headers for the client. A redirect stays under the prefix that was used."""
    asked = request.rel_url.raw_path.rstrip("/")
    prefix = asked.removesuffix(call.target.partition("?")[0].rstrip("/"))
    return [
        (
            name,
            prefix + value if name.lower() == "location" and re.match("/(?!/)", value) else value,
        )
        for name, value in _end_to_end(headers)
    ]


def _form_field(content_type: str, body: bytes) -> str | None:
    """The form's field `model`. Only headers are parsed, since a file beside it may be large."""
    parse = email.parser.BytesHeaderParser().parsebytes
    boundary = parse(f"Content-Type: {content_type}".encode(errors="replace")).get_boundary("")
    for part in body.split(f"--{boundary}".encode(errors="replace"), _MOST_FIELDS):
        head, _, value = part[:_FIELD_BYTES].lstrip().partition(b"\r\n\r\n")
        if parse(head).get_param("name", header="content-disposition") == "model":
            return value.removesuffix(b"\r\n").decode(errors="replace")
    return None


def _encoded_field(body: bytes) -> str | None:
    """The field `model` of a URL-encoded form."""
    found = re.search(rb"(?:^|&)model=([^&]{1,%d})" % _FIELD_BYTES, body)
    return unquote_plus(found[1].decode(errors="replace")) if found else None


class Router:
    """Finds models by their names and aliases. With `keyed`, our API key goes no further."""

    def __init__(self, models: Mapping[str, Model], keyed: bool) -> None:
        self.by_name = {name: m for m in models.values() for name in (m.name, *m.aliases)}
        self._dropped = (*_OF_THE_BODY_AS_SENT, *(_OF_OUR_KEY if keyed else ()))

    def find(self, name: str) -> Model:
        """Return the model with that name or alias."""
        if model := self.by_name.get(name):
            return model
        names = [*self.by_name][:_NAMES_SHOWN] + ["..."] * (len(self.by_name) > _NAMES_SHOWN)
        listed = ", ".join(names)
        raise Rejected("model_not_found", f"There is no model {name[:200]!r}. There are: {listed}")

    def route(self, request: web.Request, body: bytes) -> tuple[Model, Call]:
        """Return the model that the request is for, and the call to make."""
        target = request.rel_url.raw_path_qs
        if target.startswith(PREFIX):
            model, target = self._by_path(target.removeprefix(PREFIX))
        else:
            model, body = self._by_content(request, body)
        headers = _end_to_end(list(request.headers.items()), *self._dropped)
        return model, Call(request.method, target, headers, body)

    def _by_path(self, target: str) -> tuple[Model, str]:
        """The longest name that fits is taken, since names may have slashes in them."""
        path, mark, query = target.partition("?")
        steps = path.split("/")
        for count in range(min(len(steps), 16), 0, -1):
            if model := self.by_name.get(unquote("/".join(steps[:count]))):
                return model, f"/{'/'.join(steps[count:])}{mark}{query}"
        return self.find(unquote(steps[0])), "/"

    def _by_content(self, request: web.Request, body: bytes) -> tuple[Model, bytes]:
        fields, name = None, request.query.get("model")
        if request.content_type == "multipart/form-data":
            name = _form_field(request.headers["Content-Type"], body) or name
        elif body:
            try:
                fields = json.loads(body)
            except (ValueError, RecursionError) as error:
                if request.content_type == "application/x-www-form-urlencoded":
                    name = _encoded_field(body) or name
                if not name:
                    raise Rejected("bad_request", f"The body is not JSON: {error}.") from None
            name = fields.get("model", name) if isinstance(fields, dict) else name
        if not isinstance(name, str):
            raise Rejected(
                "bad_request" if body or request.method == "POST" else "not_found",
                f"Name a model, as `model` in the body or the query, or as {PREFIX}NAME/PATH.",
            )
        model = self.find(name)
        if isinstance(fields, dict) and (known_as := model.served_as or model.name) != name:
            body = json.dumps(fields | {"model": known_as}).encode()
        return model, body
