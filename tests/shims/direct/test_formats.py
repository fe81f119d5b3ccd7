"""The digest and the codec, against independent readings of their descriptions."""

import ctypes
import struct

import numpy as np
import pytest

from support.standin import MIB, ROOT, compile_c

LANES = 16384
PACKER = """
#include "base/codec.h"
uint32_t pack(char *to, const char *chunk) {
    static struct tile tile;
    uint32_t cursor = 0;
    for (unsigned i = TILES; i--;) pack_tile(&tile, to, chunk, i, &cursor);
    return TILE_TABLE_BYTES + cursor;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    (folder / "pack.c").write_text(PACKER)
    sources = folder / "pack.c", ROOT / "shims/base/chunk.c"
    built = compile_c(folder / "formats.so", "-shared", "-fPIC", f"-I{ROOT}/shims", *sources)
    library = ctypes.CDLL(built)
    library.key_table_new.restype = ctypes.c_void_p
    library.chunk_unpack.restype = ctypes.c_bool
    return library


def chacha20(key, blocks):
    start = np.zeros((16, blocks), np.uint32)
    start[:12] = np.frombuffer(b"expand 32-byte k" + key, np.uint32)[:, None]
    start[12] = np.arange(blocks)
    x = start.copy()
    columns = [(0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)]
    diagonals = [(0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)]
    for a, b, c, d in (columns + diagonals) * 10:
        for total, added, mixed, by in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            x[total] += x[added]
            x[mixed] ^= x[total]
            x[mixed] = x[mixed] << by | x[mixed] >> 32 - by
    return (x + start).T


def test_the_digest_is_nh_under_keys_from_chacha20(library):
    assert chacha20(bytes(32), 1).tobytes().hex().startswith("76b8e0ada0f13d90405d6ae55386bd28")
    rng = np.random.default_rng(1)
    key, chunk = rng.bytes(32), rng.bytes(2 * MIB)
    keys = chacha20(key, 3 * LANES).reshape(LANES, 48)
    lanes = np.frombuffer(chunk, np.uint32).reshape(64, 8, 256, 4).swapaxes(1, 2).reshape(LANES, 32)
    sums = [(lanes + keys[:, shift : shift + 32]).astype(np.uint64) for shift in (0, 2, 4, 6)]
    wanted = struct.pack("<4Q", *((each[:, ::2] * each[:, 1::2]).sum() for each in sums))
    found = ctypes.create_string_buffer(32)
    library.chunk_digest(ctypes.c_void_p(library.key_table_new(key)), chunk, found)
    assert found.raw == wanted


def unpacked_tile(packed, number):
    offset, length, first, spare = struct.unpack_from("<IHBB", packed, 8 * number)
    tile = packed[offset : offset + length]
    if spare == 255:
        return tile
    rows = np.frombuffer(tile, np.uint8, 1024 * (11 + spare)).reshape(-1, 256, 4)
    low = rows[:8].swapaxes(0, 1).reshape(256, 32)
    planes = np.unpackbits(rows[8:], axis=2, bitorder="little")
    bits = sum(plane.astype(np.uint16) << place for place, plane in enumerate(planes))
    exponents, escaped = first + (bits & 7), bits & 7 == 7
    exponents[escaped] = np.frombuffer(tile, np.uint8, escaped.sum(), rows.size)
    values = (exponents << spare | bits >> 3) << 8 | low
    return (values >> 1 | values << 15).reshape(256, 16, 2).swapaxes(0, 1).tobytes()


def test_a_packed_chunk_is_laid_out_as_described_and_loses_no_value(library):
    rng = np.random.default_rng(2)
    weights = rng.normal(0, 0.02, MIB).astype(np.float32)
    values = (weights.view(np.uint32) >> 16).astype(np.uint16)
    values[: MIB // 4] = weights[: MIB // 4].astype(np.float16).view(np.uint16)
    values[::16] = np.arange(1 << 16)  # NaNs, infinities and subnormals among them
    values[-8192:] = rng.integers(0, 1 << 16, 8192)
    chunk, packed, back = values.tobytes(), *(ctypes.create_string_buffer(2 * MIB) for _ in "ab")
    length = library.pack(packed, chunk)
    table = packed.raw
    assert length < 0.85 * len(chunk) and set(table[7:1024:8]) == {0, 3, 255}
    assert b"".join(unpacked_tile(table, number) for number in range(128)) == chunk
    assert library.chunk_unpack(back, packed, ctypes.c_size_t(length)) and back.raw == chunk
    assert not library.chunk_unpack(back, packed, ctypes.c_size_t(length - 128))
