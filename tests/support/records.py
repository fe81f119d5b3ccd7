"""Hand-made records and captures."""

import struct

from ckptscope.checkpoint.driver.protocol import REPLY, command
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Kind, Record, Tag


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
