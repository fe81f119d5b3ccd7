import struct
from collections import Counter

from ckptscope.checkpoint.driver.protocol import Action, Op
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.records import Flag, Kind, Record
from support.records import asked, capture_of, escape, freed, made, replied

TABLE = tables.load("580.142")
CLIENT, DEVICE, MEMORY, MIB, GIB = 0x41, 0x80, 0x40, 1 << 20, 1 << 30


def packed(type_name, **values):
    layout = TABLE.struct(type_name)
    data = bytearray(layout.size)
    for name, value in values.items():
        field = layout.field(name)
        raw = value if isinstance(value, bytes) else value.to_bytes(field.size, "little")
        data[field.offset : field.offset + len(raw)] = raw
    return bytes(data)


def memory(client, handle, size, address):
    mapping = {"base": address, "length": size, "hClient": client, "hMemory": handle}
    return [
        made(client, client, handle, MEMORY, packed("NV_MEMORY_ALLOCATION_PARAMS", size=size)),
        escape(33, packed("UVM_MAP_EXTERNAL_ALLOCATION_PARAMS", **mapping), path="/dev/nvidia-uvm"),
    ]


def test_a_real_checkpoint_frees_everything_and_restore_makes_the_memory_again(real, run):
    before = run("objects", real / "8gib", "--phase", "lock", "--json")
    large = {one["id"]: one for one in before if one["bytes"] == GIB}
    assert len(large) == 8 and {one["freed_in"] for one in before} == {"checkpoint"}
    parents = {one["id"]: one["class"] for one in before}
    assert {parents[one["parent"]] for one in large.values()} == {"NV01_DEVICE_0"}
    assert run("objects", real / "8gib", "--phase", "checkpoint", "--json") == []

    again = [one for one in run("objects", real / "8gib", "--json") if one["bytes"] == GIB]
    assert sorted(one["replaces"] for one in again) == sorted(large)
    for one in again:
        (new,), (old,) = one["mappings"], large[one["replaces"]]["mappings"]
        assert (new["space"], new["address"], new["unmapped_ns"]) == ("gpu", old["address"], None)
        assert old["unmapped_ns"] and one["restored_from"] is None  # no copies were recorded


def test_changes_are_in_order_and_agree_with_the_calls(real, run):
    changes = run("objects", real / "small", "--phase", "restore", "--changes", "--json")
    times = [change[f"{change['change']}_ns"] for change in changes]
    assert times == sorted(times)
    found = Counter(change["class"] for change in changes if change["change"] == "made")
    del found["NV01_MEMORY_SYSTEM_OS_DESCRIPTOR"]  # made by another escape than `hist` counts
    bars = run("hist", real / "small", "--by", "class", "--json")
    assert found == {bar["name"]: bar["count"] for bar in bars if bar["phase"] == "restore"}
    assert "freed with parent" in run("objects", real / "small", "--changes")


def test_the_tree_as_text_and_wrong_phases(real, run):
    lines = run("objects", real / "small", "--phase", "running").splitlines()
    assert lines[1].startswith("NV01_ROOT_CLIENT ")
    assert any(line.startswith("      HOPPER_CHANNEL_GPFIFO_A ") for line in lines)
    run("objects", real / "small", "--phase", "restore:2", status=1)
    assert "restore (1)" in run.errors
    run("objects", real / "small", "--all", "--changes", status=2)


def test_failed_calls_reused_handles_and_objects_from_before_the_recording(tmp_path, run):
    duplicate = struct.pack("<7I", 1, 1, 6, 1, 5, 0, 0)
    arm = packed("NVOS32_PARAMETERS.data.AllocSize", hMemory=7, size=4096)
    heap = packed("NVOS32_PARAMETERS", hRoot=1, hObjectParent=2, function=2, data=arm)
    records = [made(1, 1, 2, DEVICE), made(1, 2, 3, MEMORY, status=0x51), *memory(1, 5, MIB, GIB)]
    records += [escape(0x34, duplicate), escape(0x4A, heap), freed(1, 2, 9), freed(1, 1, 2)]
    records += [made(1, 1, 2, DEVICE), made(0, 0, 1, CLIENT, pid=2), escape(0x29, bytes(20))]
    found = run("objects", capture_of(tmp_path / "c", records).path, "--all", "--json")
    assert [(o["handle"], o["parent"], o["bytes"], bool(o["freed_ns"])) for o in found] == [
        *((1, None, None, False), (2, 0, None, True), (5, 0, MIB, False), (6, 0, MIB, False)),
        *((7, 1, 4096, True), (9, 1, None, True), (2, 0, None, False), (1, None, None, False)),
    ]
    assert [o["handle"] for o in found if o["made_ns"] is None] == [1, 9]
    assert "1 calls could not be decoded" in run.errors


def cycle(copies):
    records = [made(0, 0, 1, CLIENT), *memory(1, 5, 4 * MIB, GIB), *memory(1, 6, 2 * MIB, 2 * GIB)]
    records += [asked(Op.ACTION, Action.CHECKPOINT), freed(1, 1, 1), replied(0, 2)]
    records += [asked(Op.ACTION, Action.RESTORE), made(0, 0, 2, CLIENT)]
    records += [*memory(2, 8, 2 * MIB, 2 * GIB), *memory(2, 9, 4 * MIB, GIB)]
    records += [Record(Kind.COPY, addr=GIB + start, length=length) for start, length in copies]
    return [*records, Record(Kind.MUNMAP, Flag.STAGING, addr=GIB, length=5 * MIB), replied(0, 1)]


def test_ranges_in_the_staging_buffer_only_where_the_copies_show_them(tmp_path, run):
    copies = [(0, 2 * MIB), (2 * MIB, 2 * MIB), (4 * MIB, MIB)]
    found = run("objects", capture_of(tmp_path / "c", cycle(copies)).path, "--all", "--json")
    first, second = {"offset": 0, "length": 2 * MIB}, {"offset": 2 * MIB, "length": 3 * MIB}
    assert {o["handle"]: o["saved_to"] for o in found if o["saved_to"]} == {6: first, 5: second}
    assert [o["restored_from"] for o in found[-2:]] == [first, second]
    found = run("objects", capture_of(tmp_path / "c", cycle(copies[1:])).path, "--all", "--json")
    assert not any(o["saved_to"] or o["restored_from"] for o in found)
