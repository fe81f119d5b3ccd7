"""Pages, searches, kernels and allocations, on images made for the purpose."""

import re
import shutil
import struct
import subprocess
import tracemalloc

import numpy as np
import pytest

from ckptscope.analysis.allocations import Allocation, allocations, place
from ckptscope.errors import Error, UsageError
from ckptscope.image import saved, search, values
from ckptscope.image.anatomy import survey
from ckptscope.image.kernels import Kernel, find_kernels
from ckptscope.image.pages import CLASSES, classify
from ckptscope.image.scan import CHUNK
from ckptscope.tracer.capture.reader import CaptureFile
from support import cubin
from support.standin import MIB, ROOT

RANDOM = np.random.default_rng(1)


def write_image(path, length, contents, version=1):
    with path.open("wb") as file:
        file.write(saved.HEADER.pack(saved.MAGIC, version, 0x1000, length, b"shim"))
        for offset, data in contents.items():
            file.seek(4096 + offset)
            file.write(data)
        file.truncate(4096 + length)
    return path


@pytest.fixture
def made(tmp_path):
    return lambda *what: saved.SavedImage(write_image(tmp_path / "image", *what))


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (b"", "zeros"),
        (bytes(4095) + b"\1", "sparse"),
        (cubin.code(1, 256), "code"),
        (bytes(1000) + cubin.code(2, 16), "code"),
        (RANDOM.bytes(4096), "dense"),
        (RANDOM.normal(size=1024).astype("f4").tobytes(), "dense"),
        (np.full(1024, 0x000FF000, "u4").tobytes(), "dense"),  # every word could end an instruction
        (np.tile(np.array([1, 2, 3, 0x000E0000], "u4"), 256).tobytes(), "dense"),
    ],
    ids=range(8),
)
def test_pages_are_classified(data, name):
    assert CLASSES[classify(np.frombuffer(data.ljust(4096, b"\0"), np.uint8))[0]] == name


def test_a_survey_counts_every_page_in_memory_that_does_not_grow(made):
    length, peaks = 512 * MIB + 5, []
    contents = {4096: cubin.code(1), 300 * MIB: RANDOM.bytes(MIB), length - 1: b"\1"}
    for size, data in ((64 * MIB, {}), (length, contents)):
        with made(size, data) as image:
            tracemalloc.start()
            anatomy = survey(image)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert anatomy.as_json()["pages"] == {"zeros": 130815, "sparse": 1, "code": 1, "dense": 256}
    assert sum(region.length for region in anatomy.regions()) == length
    assert (300 * MIB, MIB, [0, 0, 0, 256]) in anatomy.regions()
    assert [CLASSES[cell] for cell in anatomy.cells(4)[1]] == ["code", "dense", "sparse"]
    assert peaks[1] < peaks[0] + 16 * MIB


@pytest.mark.parametrize("needle", [b"\1", b"\1\0\0\0", b"\0\0\2\1\2", bytes(6)])
def test_a_search_agrees_with_a_regular_expression(made, needle):
    data = bytearray(b"\3" * (2 * CHUNK + 1001))
    for at in (0, (1 << 18) - 1000, CHUNK - 1000, len(data) - 2000):
        data[at : at + 2000] = RANDOM.integers(0, 3, 2000, np.uint8).tobytes()
    data[CHUNK - 1 : CHUNK - 1 + len(needle)] = needle
    data[-2:] = b"\1\0"  # the padding behind the image is no part of it
    wanted = [match.start() for match in re.finditer(b"(?=%b)" % re.escape(needle), data)]
    with made(len(data), {0: data}) as image:
        assert [match.offset for match in search.find(image, needle, most=9999)] == wanted
        assert [match.offset for match in search.find(image, needle, most=1)] == wanted[:1]


def test_alone_looks_across_chunks_and_past_many_crowded_matches(made):
    lone = [2 * CHUNK + 301, 3 * CHUNK - 2]
    crowded = {0: b"e\0\0\0" * 9999, CHUNK - 1: b"e", CHUNK + 200: b"x", 2 * CHUNK - 9: b"x"}
    with made(3 * CHUNK + 2, crowded | dict.fromkeys([2 * CHUNK, *lone], b"e")) as image:
        found = search.find(image, b"e\0\0\0", alone=True, most=5)
    assert found == [(offset, "sparse", True) for offset in lone]


def test_of_kernels_that_begin_alike_the_best_comes_first(made):
    code = cubin.code(1)
    with made(MIB, {4096: code[:64] + cubin.code(2), 9008: code}) as image:
        found = search.find_code(image, [Kernel("k", "sm_90", code)])
    assert [(match.offset, match.same == 1) for match in found] == [(9008, True), (4096, False)]


def test_a_kernel_is_found_although_the_loader_patched_its_first_instructions(made, tmp_path):
    """The driver's own compiler puts a variable's address into the second and the third."""
    code, relocations = cubin.code(1), struct.pack("<Q16xQ16x", 16, 32)
    (path := tmp_path / "cubin").write_bytes(
        cubin.elf({".text.k": code, ".rela.text.k": relocations})
    )
    with made(MIB, {9008: code, 9008 + 20: b"addr", 9008 + 36: b"ess!"}) as image:
        found = search.find_code(image, find_kernels(path, "k"))
    assert [(match.offset, match.same) for match in found] == [(9008, 1)]


def test_kernels_are_read_from_every_cubin_of_an_executable(tmp_path, monkeypatch):
    codes, path = [cubin.code(seed) for seed in range(3)], tmp_path / "program"
    old, new = cubin.cubin(80, _Z3addPi=codes[0], other=codes[1]), cubin.cubin(add=codes[2])
    path.write_bytes(cubin.executable(old, new, b"\x28\xb5\x2f\xfd packed"))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert find_kernels(path, "add") == [
        Kernel("_Z3addPi", "sm_80", codes[0]),
        Kernel("add", "sm_90", codes[2]),
    ]
    with pytest.raises(Error, match=r"compressed.*cuobjdump"):
        find_kernels(path, "missing")
    path.write_bytes(old)
    with pytest.raises(Error, match="It has _Z3addPi, other"):
        find_kernels(path, "missing")
    for length in range(0, len(whole := cubin.executable(old)), 13):
        path.write_bytes(whole[:length])
        with pytest.raises(Error):
            find_kernels(path, "missing")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_kernels_are_read_from_what_nvcc_builds(tmp_path):
    found = []
    flags = [["-cubin"], ["-fatbin"], ["-fatbin", "-Xfatbin=-compress-all"]]
    for index, each in enumerate(flags[: 3 if shutil.which("cuobjdump") else 2]):
        source, output = ROOT / "notebooks/counter.ptx", tmp_path / str(index)
        subprocess.run(["nvcc", "-arch=sm_90", *each, "-o", output, source], check=True)
        found += find_kernels(output, "increment")
    assert len(found) > 1 and len(set(found)) == 1 and found[0].architecture == "sm_90"
    assert CLASSES[classify(np.frombuffer(found[0].code.ljust(4096, b"\0"), np.uint8))[0]] == "code"


def test_allocations_are_placed_only_as_far_as_the_copies_confirm():
    made = [Allocation(0, size * MIB, "device", n, None) for n, size in enumerate((6, 4, 2, 2, 2))]
    copies = [2 * MIB, 2 * MIB, 8192, 2 * MIB, 2 * MIB, MIB, 2 * MIB, 2 * MIB, 2 * MIB]
    placed = [(each.offset, each.length) for each in place(made, copies, 2 * MIB)]
    assert placed == [(0, 4 * MIB + 8192), (4 * MIB + 8192, 4 * MIB), (8 * MIB + 8192, MIB)]


def test_a_real_restore_places_most_of_its_image():
    capture = CaptureFile(ROOT / "notebooks/data/phases/cycle.ckpt")
    rows = capture.rows()
    length = int(rows["length"][rows["map_flags"] == 0x8022].max())
    placed = allocations(capture, length)
    assert 0.9 * length < sum(each.length for each in placed) < length
    assert all(each.gpu_address for each in placed)
    with pytest.raises(Error, match="Record a cycle of this process"):
        allocations(capture, length + MIB)


@pytest.mark.parametrize("kind", values.TYPES[:-1])
def test_values_are_stored_as_numpy_stores_them(kind):
    data = values.pack(kind, ["100", "3"])
    wide = np.array([100, 3], "<f4" if kind == "bf16" else f"<{kind[0]}{int(kind[1:]) // 8}")
    assert data == (wide.view("<u2")[1::2] if kind == "bf16" else wide).tobytes()
    assert values.unpack(kind, data) == [100, 3]
    with pytest.raises(UsageError):
        values.pack(kind, ["1e39" if kind != "f64" else "one"])


def test_damaged_and_newer_files_are_refused(tmp_path):
    with pytest.raises(Error, match="Upgrade"):
        saved.SavedImage(write_image(tmp_path / "new", MIB, {}, version=saved.VERSION + 1))
    (path := write_image(tmp_path / "cut", MIB, {})).write_bytes(path.read_bytes()[:-1])
    with pytest.raises(Error, match="cut short"):
        saved.SavedImage(path)
