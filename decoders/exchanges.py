"""Pair the messages on a service pipe with their replies, knowing nothing of what they mean."""

from collections.abc import Sequence
from typing import NamedTuple

from ckptscope.tracer.capture.records import Kind, Record, Tag


class Exchange(NamedTuple):
    pipe: str  # that the message came in on
    answer_pipe: str
    message: bytes
    reply: bytes

    def word(self, offset: int) -> int:
        return int.from_bytes(self.message[offset : offset + 4], "little")

    def reply_word(self, offset: int) -> int:
        return int.from_bytes(self.reply[offset : offset + 4], "little")


def exchanges(records: Sequence[Record]) -> list[Exchange]:
    """Of one thread. A reply is its longest write before the next message; others wake threads."""
    found: list[Exchange] = []
    for record in records:
        if data := record.parts.get(Tag.DATA):
            if record.kind == Kind.READ:
                found.append(Exchange(record.path, "", data, b""))
            elif record.kind == Kind.WRITE and found and len(data) >= len(found[-1].reply):
                found[-1] = found[-1]._replace(answer_pipe=record.path, reply=data)
    return [exchange for exchange in found if exchange.reply]
