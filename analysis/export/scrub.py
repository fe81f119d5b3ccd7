"""A copy of a capture that can be shared.

Only bytes that are understood are kept, since anything else may be the target's own memory.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ckptscope.analysis.calls import calls
from ckptscope.checkpoint.driver.protocol import MAX_PAIRS, REPLY
from ckptscope.decoders.call import DecodedCall, Payload
from ckptscope.decoders.masks import IDENTIFYING, UUID_SIZE, Masks
from ckptscope.decoders.names import ALLOC, CONTROL, XFER, Space, device_space
from ckptscope.decoders.values import uuid_text
from ckptscope.files import CAPTURE, replacing
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.meta import Meta
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import HEAD, Flag, Kind, Record, Tag

_KEPT = (
    *("tool", "driver", "libcuda", "gpu", "link", "cpu", "cores", "kernel", "huge_pages"),
    *("sizes_from", "dropped", "clean", "ceilings"),
)
_UUID_TEXT = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter words would match by chance
_MAX_SECRETS = 256


def _path(path: str) -> str:
    if device_space(path) != Space.FOREIGN:
        return "/dev/" + path.removesuffix(" (deleted)").rpartition("/")[2]
    return path if re.fullmatch(r"(pipe:\[[0-9]+\])?", path) else "(removed)"


def _without_paths(value: Any) -> Any:
    """A reason for standing aside may name a folder."""
    if isinstance(value, dict):
        return {key: _without_paths(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_without_paths, value))
    return "(removed)" if isinstance(value, str) and "/" in value else value


def _meta(meta: Meta) -> dict[str, Any]:
    kept = {
        key: _UUID_TEXT.sub(b"(removed)", ascii(value)[1:-1].encode()).decode()
        if isinstance(value, str)
        else value
        for key, value in meta.items()
        if key in _KEPT
    }
    if "cycles" in meta:
        kept["cycles"] = _without_paths(meta["cycles"])
    if "processes" in meta:  # call sites need libcuda's place and build id
        kept["processes"] = [
            {
                "pid": process["pid"],
                "command": [],
                "modules": [
                    module | {"path": "libcuda.so.1"}
                    for module in process["modules"]
                    if Path(module["path"]).name.startswith("libcuda.so")
                ],
            }
            for process in meta["processes"]
        ]
    return kept


def _private_words(capture: CaptureFile) -> Iterator[str]:
    yield from capture.meta.get("command", [])
    for process in capture.meta.get("processes", []):
        yield from process["command"]
        yield from (str(Path(module["path"]).parent) for module in process["modules"])
    yield from (path for path in capture.paths if "/" in path and _path(path) != path)


class _Scrubber:
    """Give it every call twice. The first time it learns the UUIDs, to find them anywhere."""

    def __init__(self, capture: CaptureFile) -> None:
        self._table = tables.select(capture.meta.get("driver"))
        self._masks = Masks(self._table)
        self._uuids: dict[bytes, bytes] = {}
        words = dict.fromkeys(word.encode(errors="replace") for word in _private_words(capture))
        long = [word for word in words if len(word) >= _SHORTEST_SECRET][:_MAX_SECRETS]
        # Buffers that the driver is to fill arrive with whatever was in them.
        self._strays = {word: bytes(len(word)) for word in sorted(long, key=len, reverse=True)}

    def _numbered(self, uuid: bytes) -> bytes:
        """GPUs stay apart: the first is 00000000-0000-0000-0000-000000000001."""
        if not any(uuid):
            return uuid
        if uuid not in self._uuids:
            self._uuids[uuid] = new = (len(self._uuids) + 1).to_bytes(UUID_SIZE)
            # A real one is random. Left-over memory in its place must not match other fields.
            if uuid.count(0) <= 4 and len(self._uuids) <= _MAX_SECRETS:
                self._strays |= {uuid: new, uuid_text(uuid).encode(): uuid_text(new).encode()}
        return self._uuids[uuid]

    def _uuid_field(self, data: bytes) -> bytes:
        if found := _UUID_TEXT.search(data):
            new = self._numbered(bytes.fromhex(found[0].decode().replace("-", "")))
            prefix = data[:4] if data.startswith((b"GPU-", b"MIG-")) else b""
            return (prefix + uuid_text(new).encode()).ljust(len(data), b"\0")[: len(data)]
        return self._numbered(data[:UUID_SIZE]).ljust(len(data), b"\0")

    def _masked(self, data: bytes, type_name: str) -> bytes:
        """`data` is a whole number of elements."""
        if type_name == "char":
            return data.partition(b"\0")[0].ljust(len(data), b"\0")
        mask = self._masks.of(type_name)
        size = len(mask.kept)
        clean = bytearray((np.frombuffer(data, np.uint8).reshape(-1, size) * mask.kept).tobytes())
        for start in range(0, len(data), size) if mask.uuids or mask.texts else ():
            old, new = data[start : start + size], memoryview(clean)[start : start + size]
            for span in mask.texts:
                new[span] = self._masked(bytes(new[span]), "char")
            for span in mask.uuids:
                if any(old[span]):
                    new[span] = self._uuid_field(old[span])
        return bytes(clean)

    def _part(self, data: bytes, payload: Payload | None, assumed: bool) -> bytes:
        size = self._table.sizeof(payload.type) if payload else None
        if not payload or not payload.type or not size:
            return b"" if assumed else bytes(len(data))
        data = data[:size] if assumed else data
        return bytes(len(data)) if len(data) % size else self._masked(data, payload.type)

    def _ioctl_part(self, call: DecodedCall, tag: int, data: bytes) -> bytes:
        r = call.record
        wrapped = r.request & 0xFF == XFER and device_space(r.path) == Space.ESCAPE
        if tag in (Tag.ARG_IN, Tag.ARG_OUT):
            if wrapped or not (call.args and call.args.type):
                naming = wrapped or (
                    r.request & 0xFF in (CONTROL, ALLOC) and call.escape != call.name
                )
                if naming:  # the first words are handles, and the number that names the call
                    return data[: HEAD.size].ljust(len(data), b"\0")
            return self._part(data, call.args, bool(r.flags & Flag.ASSUMED_ARG))
        if tag in (Tag.PARAMS_IN, Tag.PARAMS_OUT):
            payload = call.args if wrapped else call.params
            return self._part(data, payload, bool(r.flags & Flag.ASSUMED_PARAMS))
        if tag & 0xFF in (Tag.POINTED_IN, Tag.POINTED_OUT):
            layout = self._table.struct(call.params.type if call.params else None)
            fields = layout.fields if layout else []
            name = next((field.name for field in fields if field.offset == tag >> 8), "")
            payload = None if IDENTIFYING.search(name) else call.pointed.get(name)
            unfilled = tag & 0xFF == Tag.POINTED_IN and payload and payload.type == "char"
            return self._part(data, None if unfilled else payload, False)
        return data if tag == Tag.CALLERS else b""

    def _message(self, call: DecodedCall, data: bytes) -> bytes:
        """A command's tail is left-over memory, or settings for the shim."""
        fields = call.args.value if call.args and call.args.type is not None else None
        if fields is None:
            return data if len(data) == REPLY.size and call.record.kind == Kind.WRITE else b""
        end = HEAD.size + 2 * UUID_SIZE * min(len(fields.get("device_map", ())), MAX_PAIRS)
        uuids = (data[at : at + UUID_SIZE] for at in range(HEAD.size, end, UUID_SIZE))
        return (data[: HEAD.size] + b"".join(map(self._numbered, uuids))).ljust(len(data), b"\0")

    def record(self, call: DecodedCall) -> Record:
        record, parts = call.record, {}
        for tag, data in record.parts.items():
            if record.kind == Kind.IOCTL:
                data = self._ioctl_part(call, tag, data)
            else:
                data = self._message(call, data) if tag == Tag.DATA else b""
            for stray, replacement in self._strays.items():
                data = data.replace(stray, replacement)
            if data:
                parts[tag] = data
        record.parts = parts
        if record.kind != Kind.PHASE:
            record.path = _path(record.path)
        return record


def scrub(capture: CaptureFile, output: Path) -> None:
    with replacing(output, CAPTURE) as file:
        scrub_into(capture, file)


def scrub_into(capture: CaptureFile, file: BinaryIO) -> None:
    scrubber = _Scrubber(capture)
    for call in calls(capture):
        scrubber.record(call)
    meta = _meta(capture.meta) | ({"clean": False} if capture.damage else {})
    with writer.into(file, meta) as scrubbed:
        for call in calls(capture):
            scrubbed.add(scrubber.record(call))
