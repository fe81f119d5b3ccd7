import struct

from ckptscope.checkpoint.driver.protocol import CONNECT, Action, Op, command
from ckptscope.decoders.stream import Decoder
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.records import Kind, Record, Tag


def talk(*messages):
    decoder = Decoder(tables.select(None))
    return [
        decoder.decode(Record(kind, ret=len(data), parts={Tag.DATA: data}))
        for kind, data in messages
    ]


def test_two_words_mean_what_was_asked():
    words = Kind.WRITE, struct.pack("<II", 401, 2)
    calls = talk((Kind.READ, CONNECT), words, (Kind.READ, command(Op.GET_STATE)), words, words)
    assert calls[1].args.value == {"message": "descriptors", "read_fd": 401, "write_fd": 2}
    assert calls[3].args.value == {"message": "reply", "result": 401, "state": "checkpointed"}
    assert [call.failed for call in calls] == [False, False, False, True, False]
    assert calls[4].undecoded == ["not a known pipe message"]


def test_a_device_map():
    pairs = [(bytes(range(16)), b"\xff" * 16)]
    (call,) = talk((Kind.READ, command(Op.ACTION, Action.RESTORE, 0, pairs)))
    assert call.args.value["action"] == "restore"
    assert call.args.value["device_map"] == [
        {
            "old": "00010203-0405-0607-0809-0a0b0c0d0e0f",
            "new": "ffffffff-ffff-ffff-ffff-ffffffffffff",
        }
    ]


def test_an_unknown_command_keeps_its_bytes():
    (call,) = talk((Kind.READ, command(9, 7)))
    assert call.args.value == {"message": "unknown(9)", "raw": "0900000007"}
