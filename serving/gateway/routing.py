"""Which model a request is for, and the target and body that its server gets."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from aiohttp import web

from ckptscope.serving.config import Model
from ckptscope.serving.exchange import Rejected
from ckptscope.serving.gateway import bodies, naming

PREFIX = "/upstream/"
_NAMES_SHOWN = 10
_MOST_STEPS = 16  # of a path, that a model's name can span


class Route(NamedTuple):
    model: Model
    target: str  # the path and the query, still encoded
    body: bytes
    fields: dict[str, Any]  # of a JSON body, if it had to be parsed
    prefix: str  # what a path of the server's needs in front, to lead to it through the gateway


class Unnamed(Rejected):
    """The request names no model. `fields` may tell which is meant."""

    fields: dict[str, Any]


class _Content(NamedTuple):
    """What a body has: JSON's fields, a form's `model`, or a `problem` if it is neither."""

    fields: dict[str, Any]
    form: naming.Mention | None = None
    problem: Rejected | None = None


def _content(request: web.Request, body: bytes) -> _Content:
    if not body:
        return _Content({})
    if bodies.stays_encoded(request):
        words = "Cannot read the body's Content-Encoding. Use gzip, or name the model in the query."
        return _Content({}, problem=Rejected("unknown_encoding", words))
    if request.content_type == "multipart/form-data":
        return _Content({}, naming.in_multipart(request.headers["Content-Type"], body))
    try:
        value = bodies.parse_json(body)
        return _Content(value if isinstance(value, dict) else {})
    except Rejected as problem:
        is_form = request.content_type == "application/x-www-form-urlencoded"  # so is curl's JSON
        return _Content({}, naming.in_urlencoded(body) if is_form else None, problem)


def _known_as(model: Model, name: str) -> str:
    """The server's name for one of the model's. Any other name is not ours to change."""
    is_ours = name == model.name or name in model.aliases or name in model.variants
    return model.served_as or model.name if is_ours and name not in model.adapters else name


def _looks_into_bodies(model: Model) -> bool:
    edits = model.strip_params or model.set_params or model.variants
    return bool(edits or model.served_as or model.aliases)


def _edited(model: Model, content: _Content, body: bytes) -> bytes:
    """The body is written afresh only if something in it has to change."""
    if form := content.form:
        return form.changed(body, _known_as(model, form.name))
    if not (fields := content.fields):
        return body
    edited = {key: value for key, value in fields.items() if key not in model.strip_params}
    edited |= model.set_params
    if isinstance(name := fields.get("model"), str):
        edited |= model.variants.get(name, {}) | {"model": _known_as(model, name)}
    return body if edited == fields else json.dumps(edited).encode()


class Router:
    """Finds models by any of their names."""

    def __init__(self, models: Mapping[str, Model]) -> None:
        self.by_name = {name: model for model in models.values() for name in model.names}
        self.listed = [name for name, model in self.by_name.items() if not model.unlisted]

    def find(self, name: str) -> Model:
        if model := self.by_name.get(name):
            return model
        names = self.listed[:_NAMES_SHOWN] + ["..."] * (len(self.listed) > _NAMES_SHOWN)
        listed = ", ".join(names)
        raise Rejected("model_not_found", f"There is no model {name[:200]!r}. There are: {listed}")

    def route(self, request: web.Request, body: bytes, fallback: str | None = None) -> Route:
        """`fallback` is the model for a request that names none."""
        path, query = request.rel_url.raw_path, request.rel_url.raw_query_string
        in_query = naming.in_urlencoded(query.encode(errors="surrogateescape"))
        if path.startswith(PREFIX):
            model, prefix, path = self._by_path(path)
            content = _content(request, body if _looks_into_bodies(model) else b"")
        else:
            content, prefix = _content(request, body), ""
            mention = content.form or in_query
            name = content.fields.get("model", mention.name if mention else fallback)
            if not isinstance(name, str):
                raise content.problem or self._unnamed(request, content, body)
            model = self.find(name)
        if in_query and (known_as := _known_as(model, in_query.name)) != in_query.name:
            raw = in_query.changed(query.encode(errors="surrogateescape"), known_as)
            query = raw.decode(errors="surrogateescape")
            prefix = prefix or PREFIX + quote(model.name)  # a redirect would repeat that name
        target = f"{path}?{query}" if query else path
        return Route(model, target, _edited(model, content, body), content.fields, prefix)

    def _by_path(self, path: str) -> tuple[Model, str, str]:
        """The longest name that fits is taken, since names may have slashes in them."""
        steps = path.removeprefix(PREFIX).split("/")
        for count in range(min(len(steps), _MOST_STEPS), 0, -1):
            if unquote(name := "/".join(steps[:count])) in self.by_name:
                break
        return self.find(unquote(name)), PREFIX + name, "/" + "/".join(steps[count:])

    def _unnamed(self, request: web.Request, content: _Content, body: bytes) -> Unnamed:
        unnamed = Unnamed(
            "bad_request" if body or request.method == "POST" else "not_found",
            f"Name a model, as `model` in the body or the query, or as {PREFIX}NAME/PATH.",
        )
        unnamed.fields = content.fields
        return unnamed
