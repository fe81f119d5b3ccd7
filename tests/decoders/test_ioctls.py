import struct

import pytest

from ckptscope.decoders.render import Formatter
from ckptscope.decoders.stream import Decoder
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.records import Flag, Kind, Record, Tag

TABLE = tables.load("580.142")
CLASSLIST, DEVICE, SUBDEVICE = 0x800201, 0x80, 0x2080


def ioctl(number, arg, params=b"", *, out=None, params_out=None, path="/dev/nvidiactl", **rest):
    request = number if "uvm" in path else 3 << 30 | len(arg) << 16 | ord("F") << 8 | number
    parts = {Tag.ARG_IN: arg, Tag.ARG_OUT: out or arg}
    if params:
        parts |= {Tag.PARAMS_IN: params, Tag.PARAMS_OUT: params_out or params}
    return Record(Kind.IOCTL, fd=8, path=path, request=request, parts=parts, **rest)


def control(command, params=b"", flags=0, status=0, **rest):
    arg = struct.pack("<4IQII", 1, 2, command, flags, 0x1000, len(params), status)
    return ioctl(0x2A, arg, params, **rest)


def alloc(number, params=b"", **rest):
    return ioctl(
        0x2B, struct.pack("<4IQQ4I", 1, 2, 3, number, 0x1000, 0, 0, 0, 0, 0), params, **rest
    )


def decode(record):
    return Decoder(TABLE).decode(record)


def line(record, **options):
    return Formatter(TABLE, **options).line(decode(record))


def test_the_device_tells_uvm_from_rm():
    assert decode(ioctl(41, bytes(16))).name == "NV_ESC_RM_FREE"
    uvm = decode(ioctl(41, bytes(272), path="/tmp/dev/nvidia-uvm"))
    assert (uvm.name, uvm.undecoded) == ("UVM_ALLOW_MIGRATION_RANGE_GROUPS", [])
    other = decode(ioctl(41, bytes(16), path="/dev/nvidia-modeset"))
    assert (other.name, other.status) == ("ioctl 0xc0104629 (unknown)", None)


def test_an_allocation_is_nvos21_or_nvos64_by_its_size():
    short = decode(ioctl(0x2B, struct.pack("<4IQII", 1, 2, 3, SUBDEVICE, 8, 0, 0x51), b"\1\0\0\0"))
    assert (short.args.type, short.status) == ("NVOS21_PARAMETERS", "NV_ERR_NO_MEMORY")
    assert (short.name, short.params.value) == ("NV20_SUBDEVICE_0", {"subDeviceId": 1})
    assert short.failed
    assert decode(alloc(SUBDEVICE, bytes(4))).args.type == "NVOS64_PARAMETERS"


def test_a_margin_is_neither_a_mismatch_nor_a_change():
    before, after = bytes(4) + b"a" * 256, b"\2\0\0\0" + b"b" * 256
    call = decode(alloc(SUBDEVICE, before, params_out=after, flags=Flag.ASSUMED_PARAMS))
    assert (call.undecoded, call.changed()) == ([], {"params.subDeviceId": 0})
    plain = decode(alloc(0x90E6, b"a" * 256, flags=Flag.ASSUMED_PARAMS))
    assert (plain.params, plain.undecoded) == (None, [])
    uvm = ioctl(999, before, out=after, path="/dev/nvidia-uvm", flags=Flag.ASSUMED_ARG)
    assert decode(uvm).changed() == {}


@pytest.mark.parametrize(
    ("record", "name", "reason"),
    [
        (control(0x20808159, b"ab"), "control 0x20808159 (no public definition)", "publishes no"),
        (control(0x20820101, b"ab"), "control 0x20820101 (no public definition)", "publishes no"),
        (control(0x12340101, b"ab"), "control 0x12340101 (unknown)", "no such control"),
        (alloc(0x1234, b"ab"), "class 0x1234 (unknown)", "no such class"),
        (alloc(DEVICE, b"ab"), "NV01_DEVICE_0", "2 bytes, but NV0080_ALLOC_PARAMETERS has 56"),
        (alloc(DEVICE, b"ab", flags=Flag.ASSUMED_PARAMS), "NV01_DEVICE_0", "only 2 bytes read"),
        (control(0x1F0, b"abcd", flags=4), "NV0000_CTRL_CMD_SYSTEM_GET_FEATURES", "serialized"),
    ],
)
def test_what_cannot_be_decoded_stays_raw_and_says_why(record, name, reason):
    shown = decode(record).as_json()
    assert shown["name"] == name
    assert shown["params"] == {"raw": record.parts[Tag.PARAMS_OUT].hex()}
    assert len(shown["undecoded"]) == 1 and reason in shown["undecoded"][0]


def test_a_layout_of_another_version_stays_raw():
    record = ioctl(34, bytes(16), path="/dev/nvidia-uvm")
    assert (decode(record).args.type, decode(record).status) == (None, None)
    assert Decoder(tables.load("590.48.01")).decode(record).status == "NV_OK"


def test_a_wrapped_request_is_decoded_as_itself():
    call = decode(ioctl(211, struct.pack("<IIQ", 0x29, 16, 0x1000), struct.pack("<4I", 1, 2, 3, 0)))
    assert (call.name, call.status, call.params) == ("NV_ESC_RM_FREE", "NV_OK", None)
    assert call.args.value["hObjectOld"] == 3


def test_there_is_no_status_unless_the_driver_wrote_one():
    refused = control(0x1F0, bytes(4), ret=-1, errno=22)
    assert decode(refused).status is None and "= -1 EINVAL" in line(refused)
    unfinished = control(0x1F0, b"\7\0\0\0")
    unfinished.flags = Flag.UNFINISHED
    del unfinished.parts[Tag.ARG_OUT], unfinished.parts[Tag.PARAMS_OUT]
    assert decode(unfinished).status is None
    assert "params={featuresMask=7}) = ? (unfinished)" in line(unfinished)
    assert decode(control(0x1F0, bytes(4), status=0xABCD)).status == "status 0xabcd (unknown)"


def test_pointed_data():
    record = control(CLASSLIST, struct.pack("<I4xQ", 2, 0x2000))
    record.parts[Tag.POINTED_IN | 8 << 8] = bytes(8)
    record.parts[Tag.POINTED_OUT | 8 << 8] = struct.pack("<II", 0x80, 0)
    record.parts[Tag.POINTED_OUT | 40 << 8] = b"x"
    shown = decode(record).as_json()
    assert shown["pointed"] == {"classList": {"value": [0x80, 0]}, "+40": {"raw": "78"}}
    assert shown["changed"] == {"pointed.classList.value[0]": 0}
    assert "*classList=>[128, ...1 zero]" in line(record)


def test_the_heap_function_chooses_the_arm_and_flags_are_named():
    arg = bytearray(184)
    struct.pack_into("<I", arg, 8, 2)
    struct.pack_into("<II", arg, 40 + 12, 0x400, 1 << 25)
    assert list(decode(ioctl(0x4A, bytes(arg))).args.value["data"]) == ["AllocSize"]
    assert "_ALLOC_SIZE, data={AllocSize={flags=LAZY, attr=LOCATION_PCI}}" in line(
        ioctl(0x4A, bytes(arg))
    )
    arg[8] = 99
    assert len(decode(ioctl(0x4A, bytes(arg))).args.value["data"]) == 11
    assert "function=99, data=union{" in line(ioctl(0x4A, bytes(arg)))


def test_bits_without_a_name_stay_in_hex():
    assert "flags=LOCK_BYPASS|0x100," in line(control(0x1F0, bytes(4), flags=0x102))


def test_an_mmap_joins_on_the_descriptor_once():
    decoder = Decoder(TABLE)
    decoder.decode(ioctl(0x4E, struct.pack("<III36xi4x", 5, 6, 7, 15)))
    mmap = Record(Kind.MMAP, fd=15, path="/dev/nvidia0", length=4096)
    assert decoder.decode(mmap).args.value["hMemory"] == 7
    assert "hMemory" not in decoder.decode(mmap).args.value


def test_every_definition_decodes_and_prints():
    decoder, formatter = Decoder(TABLE), Formatter(TABLE)

    def filled(type_name):
        size = TABLE.sizeof(type_name) or 0
        return (b"\1" * min(size, 512)).ljust(size, b"\0")

    records = [control(n, filled(e.type)) for n, e in TABLE.controls.items()]
    records += [alloc(n, filled(e.type)) for n, e in TABLE.classes.items() if e.type is not None]
    records += [ioctl(n, filled(e.type), path="nvidia-uvm") for n, e in TABLE.uvm.items()]
    records += [
        ioctl(n, filled(e.types[0]))
        for n, e in TABLE.escapes.items()
        if e.types and n not in (0x2A, 0x2B, 211)
    ]
    assert len(records) > 1900
    for record in records:
        call = decoder.decode(record)
        assert not call.undecoded and call.name in formatter.line(call)


def test_text_from_a_capture_cannot_steer_the_terminal():
    record = ioctl(210, bytes(8) + b"\x1b[2J\x9b".ljust(64, b"\0"), path="\x1b]0;x\n/nvidiactl")
    assert line(record).isprintable() and "\\u001b[2J" in line(record)
    assert "\x1b[1mNV_ESC_CHECK_VERSION_STR\x1b[0m" in line(record, colour=True)


def test_verbose_shows_zeros():
    assert "params={}" in line(control(0x1F0, bytes(4)))
    assert "params={featuresMask=0}" in line(control(0x1F0, bytes(4)), verbose=True)
