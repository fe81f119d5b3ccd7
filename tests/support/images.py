"""Reading and editing the direct path's image, the same for the stand-in and for a GPU."""

import zlib

import ckptscope
from support.direct import Program
from support.standin import MIB

MARK = bytes.fromhex("c0ffee0123456789")


def suspended(card, how, **settings):
    """A program with a raw, a packed and an empty allocation, and their addresses."""
    program = Program(card, **settings)
    addresses = [program(f"allocate(4, '{kind}')") for kind in ("random", "bf16", "zeros")]
    program.do("lock", how)
    moved = program.order().outcomes["checkpoint"]
    assert moved.packed_bytes == 4 * MIB <= moved.zero_bytes
    return program, addresses


def assert_reads_as_on_the_gpu(image, program, addresses):
    for address in addresses:
        on_the_gpu = program(f"__import__('zlib').crc32(blocks[{address}])")
        assert zlib.crc32(image.read(image.offset_of(address), 4 * MIB)) == on_the_gpu


def read_find_and_edit(card, how, **settings):
    program, addresses = suspended(card, how, **settings)
    places = [address + 2 * MIB - 3 for address in addresses]  # across two chunks
    with ckptscope.open_image(program.pid) as image:
        assert image.bounds == "shim" and sum(a.length for a in image.allocations) == 12 * MIB
        assert (image.allocations[0].offset == 0) == (how == "park")
        assert_reads_as_on_the_gpu(image, program, addresses)
        for at in places:
            old = image.read(image.offset_of(at), len(MARK))
            assert image.write(image.offset_of(at), MARK) == old != MARK
        image.write(image.offset_of(addresses[2]), b"long" * 1000)
    with ckptscope.open_image(program.pid) as image:
        assert {match.offset for match in image.find(MARK)} == set(map(image.offset_of, places))
    program.do("restore", "unlock")
    assert [program(f"read({at}, 8)") for at in places] == [MARK] * 3
    assert program(f"read({addresses[2]}, 4001)") == b"long" * 1000 + b"\0"
