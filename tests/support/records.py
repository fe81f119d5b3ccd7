"""Hand-made records and captures."""

import struct

from ckptscope.checkpoint.driver.protocol import REPLY, Op, command
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Record, Step, Tag


def escape(number, arg, params=b"", path="/dev/nvidiactl", **fields):
    request = number if "uvm" in path else 3 << 30 | len(arg) << 16 | ord("F") << 8 | number
    parts = {Tag.ARG_IN: arg, Tag.ARG_OUT: arg}
    parts |= {Tag.PARAMS_IN: params, Tag.PARAMS_OUT: params} if params else {}
    return Record(Kind.IOCTL, path=path, request=request, parts=parts, **fields)


def made(client, parent, handle, number, params=b"", status=0, **fields):
    arg = struct.pack("<4IQII", client, parent, handle, number, bool(params), 0, status)
    return escape(0x2B, arg, params, **fields)


def freed(client, parent, handle, **fields):
    return escape(0x29, struct.pack("<4I", client, parent, handle, 0), **fields)


def asked(op, action=0, data=None, **fields):
    data = data or command(op, action)
    return Record(Kind.READ, ret=len(data), parts={Tag.DATA: data}, **fields)


def replied(result, state, **fields):
    return Record(Kind.WRITE, ret=REPLY.size, parts={Tag.DATA: REPLY.pack(result, state)}, **fields)


def capture_of(path, records, **meta):
    """The records get a microsecond each, one after the other."""
    with writer.create(path, {"driver": "580.142", **meta}) as output:
        for index, record in enumerate(records, 1):
            record.start_ns, record.end_ns = 2000 * index, 2000 * index + 1000
            output.add(record)
    return CaptureFile(path)


def rewritten(source, path, change=lambda record: record, **meta):
    """A copy of a capture. `change` may return None to drop a record, and None drops a key."""
    old = CaptureFile(source)
    kept = {key: value for key, value in (old.meta | meta).items() if value is not None}
    with writer.create(path, kept) as output:
        for record in filter(None, map(change, old.records())):
            output.add(record)
    return path


def rank_cycle(pid, start_ms, mib, ms=(1, 10, 10, 1), apart_ms=20, flags=0):
    """A lock, a checkpoint, a restore and an unlock that last `ms` and begin `apart_ms` apart."""
    records, length = [], mib << 20
    for action, (lasts, state) in enumerate(zip(ms, (1, 2, 1, 0), strict=True)):
        began = round((start_ms + action * apart_ms) * 1e6)
        ended, who = began + round(lasts * 1e6), {"pid": pid, "tid": pid}
        records.append(asked(2, action, start_ns=began - 1, end_ns=began, **who))
        if action in (1, 2):
            kind = Kind.MMAP if action == 1 else Kind.MUNMAP
            where = {"length": length, "start_ns": began + 1, "end_ns": ended - 1, **who}
            records.append(Record(kind, Flag.STAGING | flags, **where))
        records.append(replied(0, state, start_ns=ended, end_ns=ended + 1, **who))
    return records


def direct_order(pid, start_ms, state=None):
    """A message for the shim that makes it work: a prepare or a park. With no `state`, no reply."""
    began, who = round(start_ms * 1e6), {"pid": pid, "tid": pid}
    records = [
        asked(Op.GET_STATE, start_ns=began - 1, end_ns=began, **who),
        Record(Kind.STEP, request=Step.DIGEST, start_ns=began + 1, end_ns=began + 999, **who),
    ]
    if state is not None:
        records.append(replied(0, state, start_ns=began + 1000, end_ns=began + 1001, **who))
    return records


def timed_capture(path, *groups, **meta):
    """The records of all the groups keep their own times."""
    with writer.create(path, {"driver": "580.142", **meta}) as output:
        for record in sorted((r for group in groups for r in group), key=lambda r: r.start_ns):
            output.add(record)
    return path
