"""The types of the settings: each joins a reader, for pydantic, to a JSON schema, for editors."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import PlainValidator, ValidationInfo, WithJsonSchema

from ckptscope.errors import UsageError
from ckptscope.serving.config import values
from ckptscope.serving.config.commands import words_of
from ckptscope.serving.config.document import Value, items
from ckptscope.serving.config.placeholders import PID, PORT, Scope
from ckptscope.store.remote import urls

_Reader = Callable[[Value, Scope], Any]


def _read(reader: _Reader) -> PlainValidator:
    """A validator that raises all the value's problems, one in each argument."""

    def validate(value: Value, info: ValidationInfo) -> Any:
        scope: Any = info.context
        scope.problems.clear()
        try:
            found = reader(value, scope)
        except (ValueError, UsageError) as error:
            # What is wrong with a value that lacks its variable is beside the point.
            raise ValueError(*scope.problems or error.args) from None
        if scope.problems:
            raise ValueError(*scope.problems)
        return found

    return PlainValidator(validate)


def _each(reader: _Reader) -> PlainValidator:
    return _read(lambda value, scope: tuple(reader(item, scope) for item in items(value)))


def _command(*kept: str) -> PlainValidator:
    return _read(lambda value, scope: tuple(map(values.passable, words_of(value, scope, kept))))


def _choice(*words: str) -> PlainValidator:
    def reader(value: Value, scope: Scope) -> str:
        if (word := values.read_text(value, scope)) not in words:
            raise ValueError(f"{word!r} is not one of {', '.join(words[:-1])} and {words[-1]}.")
        return word

    return _read(reader)


def _read_remote(value: Value, scope: Scope) -> str:
    urls.check(url := values.read_text(value, scope))
    return url


def _typed(*types: str, **more: Any) -> WithJsonSchema:
    return WithJsonSchema({"type": [*types], **more})


_TEXTS = _typed("string", "array", items={"type": ["string", "number"]})
_AMOUNTS = _typed("number", "string", minimum=0)
_OBJECT = _typed("object")
_SWAPS = ("direct", "staging", "restart")
_BOUNDS = {"min": {"type": "integer"}, "max": {"type": "integer"}}

Name = Annotated[str | None, _read(values.read_text), _typed("string")]
Names = Annotated[tuple[str, ...], _read(values.read_names), _TEXTS]
Prose = Annotated[str, _read(values.read_prose), _typed("string")]
Flag = Annotated[bool, _read(values.read_flag), _typed("boolean")]
Limit = Annotated[float, _read(values.read_limit), _AMOUNTS]
Seconds = Annotated[float, _read(values.read_seconds), _AMOUNTS]
OptionalSeconds = Annotated[float | None, _read(values.read_seconds), _AMOUNTS]
Count = Annotated[int, _read(values.read_whole), _typed("integer", minimum=1)]
OptionalCount = Annotated[int | None, _read(values.read_whole), _typed("integer", minimum=1)]
Rank = Annotated[
    int, _read(lambda value, scope: values.read_whole(value, scope, None)), _typed("integer")
]
Size = Annotated[int | None, _read(values.read_size), _AMOUNTS]
BodySize = Annotated[int, _read(lambda value, scope: values.read_size(value, scope, 256)), _AMOUNTS]
Folder = Annotated[str, _read(values.read_folder), _typed("string")]
OptionalFolder = Annotated[str | None, _read(values.read_folder), _typed("string")]
Remote = Annotated[str | None, _read(_read_remote), _typed("string")]
UrlPath = Annotated[str, _read(values.read_url_path), _typed("string")]
Command = Annotated[tuple[str, ...], _command(PORT), _TEXTS]
StopCommand = Annotated[tuple[str, ...], _command(PORT, PID), _TEXTS]
Environment = Annotated[dict[str, str], _read(values.read_environment), _typed("object", "array")]
Gpus = Annotated[
    int | tuple[int, ...], _read(values.read_gpus), _typed("integer", "array", "string")
]
Swap = Annotated[str, _choice(*_SWAPS), _typed("string", enum=[*_SWAPS])]
Cache = Annotated[str, _choice("keep", "drop"), _typed("string", enum=["keep", "drop"])]
Bounds = Annotated[
    values.Replicas, _read(values.read_replicas), _typed("integer", "object", properties=_BOUNDS)
]
ServersKey = Annotated[str | None, _read(values.read_servers_key), _typed("string", "boolean")]
Keys = Annotated[tuple[str, ...], _each(values.read_key), _TEXTS]
Origins = Annotated[tuple[str, ...], _each(values.read_origin), _TEXTS]
Hosts = Annotated[tuple[str, ...], _each(values.read_host), _TEXTS]
JsonObject = Annotated[dict[str, Any], _read(values.read_json_object), _OBJECT]
JsonObjects = Annotated[dict[str, dict[str, Any]], _read(values.read_objects_by_name), _OBJECT]
Address = Annotated[
    tuple[str, int],
    _read(lambda value, scope: values.parse_address(values.read_text(value, scope))),
    _typed("string", "integer"),
]
