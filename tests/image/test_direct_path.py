"""The image of a process whose memory the direct path has moved."""

import json

import pytest

import ckptscope
from ckptscope.checkpoint.shim import store
from support.direct import Program
from support.images import MARK, assert_reads_as_on_the_gpu, read_find_and_edit, suspended
from support.standin import MIB


@pytest.mark.parametrize("in_store", [False, True], ids=["in memory", "in a store"])
@pytest.mark.parametrize("how", ["checkpoint", "park"])
def test_every_kind_of_chunk_is_read_found_and_edited(world, tmp_path, how, in_store):
    read_find_and_edit(world, how, **({"store": tmp_path} if in_store else {}))


def test_the_commands_and_a_saved_copy_know_the_gpu_addresses(world, tmp_path):
    def image(*arguments):
        return json.loads(world.ckptscope("image", *arguments, "--json").stdout)

    (program, addresses), saved = suspended(world, "checkpoint"), tmp_path / "saved.img"
    pointer = ["--gpu-address", hex(addresses[2] + 8)]
    assert image("write", "--pid", program.pid, *pointer, "--value", 7)["old"] == [0]
    image("save", "--pid", program.pid, "-o", saved)
    live = image("map", "--pid", program.pid)
    assert live == image("map", saved) and live["pages"]["dense"] >= 8 * MIB // 4096
    assert {each["memory"] for each in live["allocations"]} == {"direct"}
    assert image("read", saved, *pointer)["values"] == [7]
    with ckptscope.open_image(saved) as copy:
        assert_reads_as_on_the_gpu(copy, program, addresses[:2])
        with pytest.raises(ckptscope.UsageError, match="only for looking at"):
            copy.write(0, b"x")
    saved.write_bytes(saved.read_bytes()[:-1])
    with pytest.raises(ckptscope.Error, match="cut short"):
        ckptscope.open_image(saved)


def test_what_cannot_be_edited_is_refused_whole(world):
    program = Program(world)
    address, _ = program("allocate(4)"), program("allocate(0.3)")
    program.do("lock", "checkpoint")
    with ckptscope.open_image(program.pid) as image:
        start = image.offset_of(address)
        assert image.read(start - 4, 4) == bytes(4)
        with pytest.raises(ckptscope.Refused, match="padding"):
            image.write(start - 4, MARK)
        with pytest.raises(ckptscope.Refused, match="of edits before a restore"):
            image.write(start, bytes(2 * MIB))
        with pytest.raises(ckptscope.Refused, match="has not moved"):
            image.offset_of(address - 1)
        program.do("restore", "unlock")
        with pytest.raises(ckptscope.Error, match="went away"):
            image.read(start, 8)
    assert program.intact()


def test_a_staging_buffer_in_a_store_is_read_and_edited(world, tmp_path):
    program = Program(world, direct=0)
    address = program("allocate(4)")
    program(f"write({address}, {MARK!r})")
    program.do("lock", "checkpoint")
    with ckptscope.open_image(program.pid) as image:
        store.choose(program.pid, tmp_path)
        store.finish(program.pid)
        with pytest.raises(ckptscope.Error, match="moved to a store"):
            image.write(0, b"x")
    with ckptscope.open_image(program.pid) as image:
        (match,) = image.find(MARK)
        image.write(match.offset, b"edited")
    store.finish(program.pid)
    shown = world.ckptscope("status", "--pid", program.pid).stdout
    assert f"Its image is in the store {tmp_path}" in shown
    program.do("restore", "unlock")
    assert program(f"read({address}, 6)") == b"edited"
