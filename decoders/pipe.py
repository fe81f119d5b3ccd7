"""Decode the messages on libcuda's service pipe, as the target sees them."""

import struct
from typing import Any

from ckptscope.checkpoint.driver.protocol import (
    COMMAND_SIZE,
    CONNECT,
    MAX_PAIRS,
    REPLY,
    Action,
    Op,
    state_name,
)
from ckptscope.decoders.values import uuid_text
from ckptscope.tracer.capture.records import HEAD, Kind, Record, Tag

_OPS = {op.value: op.name.lower() for op in Op}
_ACTIONS = {action.value: action.name.lower() for action in Action}
_PAIR = struct.Struct("16s16s")

Message = dict[str, Any]


def _command(data: bytes) -> Message:
    op, action, timeout_ms, count = HEAD.unpack_from(data)
    message: Message = {"message": _OPS.get(op, f"unknown({op})")}
    if op == Op.ACTION:
        message |= {"action": _ACTIONS.get(action, f"unknown({action})"), "timeout_ms": timeout_ms}
    if op in (Op.ACTION, Op.TOGGLE) and count:
        whole = min(count, MAX_PAIRS, (len(data) - HEAD.size) // _PAIR.size)
        pairs = _PAIR.iter_unpack(data[HEAD.size : HEAD.size + whole * _PAIR.size])
        message["pairs"] = count
        message["device_map"] = [{"old": uuid_text(a), "new": uuid_text(b)} for a, b in pairs]
    if op not in _OPS:
        message["raw"] = data.rstrip(b"\0").hex()
    return message


class PipeDecoder:
    """Every answer is two words, so only the question before it says what they mean."""

    def __init__(self) -> None:
        self._asked: dict[tuple[int, int], str] = {}

    def decode(self, record: Record) -> Message | None:
        data, thread = record.parts.get(Tag.DATA, b""), (record.pid, record.tid)
        if record.kind == Kind.READ:
            if data == CONNECT:
                message: Message = {"message": "connect"}
            elif record.ret == COMMAND_SIZE and len(data) >= HEAD.size:
                message = _command(data)
            else:
                return None
            self._asked[thread] = message["message"]
            return message
        if len(data) != REPLY.size or thread not in self._asked:
            return None
        first, second = REPLY.unpack(data)
        asked = self._asked.pop(thread)
        if asked == "connect":
            return {"message": "descriptors", "read_fd": first, "write_fd": second}
        if asked == "handshake":  # its second word is 0 in every state
            return {"message": "reply", "result": first}
        return {"message": "reply", "result": first, "state": state_name(second)}
