"""The places where a request names its model, found so that the name can be changed there."""

import email.parser
import re
from collections.abc import Callable
from typing import NamedTuple
from urllib.parse import quote, unquote_plus

_MOST_FIELDS, _FIELD_BYTES = 256, 4096


class Mention(NamedTuple):
    """`name` stands between `start` and `end`. `encode` writes another name for that place."""

    name: str
    start: int
    end: int
    encode: Callable[[str], str]

    def changed(self, within: bytes, name: str) -> bytes:
        if name == self.name:
            return within
        written = self.encode(name).encode(errors="surrogateescape")
        return b"".join((within[: self.start], written, within[self.end :]))


def in_multipart(content_type: str, body: bytes) -> Mention | None:
    """Only the parts' headers are parsed, since a file beside the field may be large."""
    parse = email.parser.BytesHeaderParser().parsebytes
    boundary = parse(f"Content-Type: {content_type}".encode(errors="replace")).get_boundary("")
    mark = f"--{boundary}".encode(errors="replace")
    end = body.find(mark) - 2
    for _ in range(_MOST_FIELDS):
        start = end + len(mark) + 4
        if not boundary or (end := body.find(b"\r\n" + mark, start)) < 0:
            break
        head, gap, value = body[start : min(end, start + _FIELD_BYTES)].partition(b"\r\n\r\n")
        if gap and parse(head).get_param("name", header="content-disposition") == "model":
            return Mention(value.decode(errors="replace"), start + len(head + gap), end, str)
    return None


def in_urlencoded(fields: bytes) -> Mention | None:
    """For a query, or a form that is written like one."""
    if not (found := re.search(rb"(?:^|&)model=([^&]{1,%d})" % _FIELD_BYTES, fields)):
        return None
    name = unquote_plus(found[1].decode(errors="replace"))
    return Mention(name, *found.span(1), lambda name: quote(name, "", errors="surrogateescape"))
