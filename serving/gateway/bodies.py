"""A request's body: read, decompressed and parsed within limits on the memory that it takes."""

import asyncio
import gzip
import io
import json
import zlib
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web

from ckptscope.serving.exchange import Rejected
from ckptscope.text import size

STALL_S = 60  # a client that sends or reads nothing for this long must not keep a model on the GPU
MOST_VALUES = 1_000_000  # `[],` is 3 bytes of JSON, and about 80 once it is parsed
_FULL_BODIES_HELD = 32


def _gunzip(packed: bytes, most: int) -> bytes:
    return gzip.GzipFile(fileobj=io.BytesIO(packed)).read(most)


def _inflate(packed: bytes, most: int) -> bytes:
    has_header = packed[0] & 0xF == zlib.DEFLATED  # clients disagree on what "deflate" means
    decoder = zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
    body = decoder.decompress(packed, most)
    if len(body) < most and not decoder.eof:
        raise EOFError
    return body


_DECODERS: dict[str, Callable[[bytes, int], bytes]] = {
    "gzip": _gunzip,
    "x-gzip": _gunzip,
    "deflate": _inflate,
}


def _encoding(request: web.Request) -> str:
    return ",".join(request.headers.getall("Content-Encoding", ())).strip().lower()


def stays_encoded(request: web.Request) -> bool:
    """Whether the body is in an encoding that only the server could undo."""
    return _encoding(request) not in ("", "identity", *_DECODERS)


class Bodies:
    """Keeps each body within `most` bytes, and all that are held within a multiple of that."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._held = 0
        self.one_at_a_time = asyncio.Lock()  # for work that takes more memory than is counted

    @asynccontextmanager
    async def read(self, request: web.Request) -> AsyncIterator[bytes]:
        """Give the decoded body, which counts as held until the block ends."""
        length = 0

        def hold(more: int) -> None:
            nonlocal length
            length, self._held = length + more, self._held + more
            if max(length, request.content_length or 0) > self.most:
                limit = size(self.most)
                raise Rejected("too_large", f"The body is larger than `max_body`, {limit}.")
            if more and self._held > _FULL_BODIES_HELD * self.most:
                raise Rejected("busy", "Too many large requests are under way.", 1)

        try:
            hold(0)
            try:
                body = await self._receive(request, hold)
                if body and (decode := _DECODERS.get(_encoding(request))):
                    async with self.one_at_a_time:
                        body = await asyncio.to_thread(decode, body, self.most + 1)
                        hold(len(body) - length)
            except (web.RequestPayloadError, OSError, EOFError, zlib.error):
                raise Rejected("bad_request", "The body is damaged, or never came.") from None
            yield body
        finally:
            self._held -= length

    async def _receive(self, request: web.Request, hold: Callable[[int], None]) -> bytes:
        parts = []
        while not request.content.at_eof():
            async with asyncio.timeout(STALL_S):
                parts.append(await request.content.readany())
            hold(len(parts[-1]))
        return b"".join(parts)


def _marks(text: bytes) -> int:
    return sum(map(text.count, (b",", b":", b"[", b"{")))


def _has_too_many_values(body: bytes) -> bool:
    """Counts the marks outside strings, without making an object for each value."""
    if len(body) <= MOST_VALUES or _marks(body) <= MOST_VALUES:
        return False
    plain = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    if plain.count(b'"') > MOST_VALUES:
        return True
    return _marks(b"".join(plain.split(b'"')[::2])) > MOST_VALUES


def parse_json(body: bytes) -> Any:
    """Return the body's value, or raise `Rejected`."""
    try:
        text = body.decode("utf-8-sig", "surrogatepass")
        if _has_too_many_values(body):
            raise Rejected(
                "too_large",
                f"The body has over {MOST_VALUES:,} JSON values. Split the request, or send it "
                "to /upstream/NAME/PATH.",
            )
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Rejected("bad_request", f"The body is not JSON: {error}.") from None
