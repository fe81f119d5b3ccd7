"""`protocol inspect`. CKPTSCOPE_TEST_LIBCUDA, a glob, adds NVIDIA's own files."""

import glob
import os
import platform
import random
import re
import shutil

import pytest

from ckptscope.errors import Error
from ckptscope.experiments.protocol.inspection import CALLED, STUBS, inspect
from support import libcuda
from support.standin import ROOT

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="assembles x86-64 code")


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return libcuda.build(tmp_path_factory.mktemp("libcuda") / "libcuda.so.1")


def missing(found):
    needs = found["needs"].values()
    return {name for need in needs for name, there in need["items"].items() if not there}


def test_a_whole_library_has_everything_and_the_rest_stays_unknown(good, run, tmp_path):
    found = run("protocol", "inspect", good, "--json")
    assert (found["libcuda"], found["version_from"]) == ("601.12.03", "contents")
    assert not missing(found) and len(found["build_id"]) == 40 and not found["known_branch"]
    assert "pipe_protocol" in found["unknown"]
    misnamed = shutil.copy(good, tmp_path / "libcuda.so.580.1")
    assert "through the checkpoint API" in run("protocol", "inspect", misnamed)
    assert "name says 580.1, but it holds 601.12.03" in run.errors


def test_it_looks_for_what_the_direct_path_does(standin_libraries):
    header = (ROOT / "shims/direct/cuda.h").read_text()
    lists = dict(re.findall(r"#define (CUDA_\w+)\(X\)((?:.*\\\n)*.*)", header))
    assert set(re.findall(r"X\((\w+)", lists["CUDA_HOOKED"])) == set(STUBS)
    assert set(re.findall(r"X\((\w+)", lists["CUDA_CALLED"])) == set(CALLED)
    # The shim takes the stand-in's stubs, as the tests of the direct path show.
    found = inspect(standin_libraries / "libcuda.so.1").needs["stubs"].items
    assert all(found[name] for name in STUBS)


def test_each_thing_that_is_missing_is_named(run, tmp_path):
    odd = [
        libcuda.GOOD_STUB.replace("0x321cba00", "0x321cba01"),
        libcuda.GOOD_STUB.replace("slot", "sealed"),
        libcuda.GOOD_STUB.replace("je 1f", ".fill 82, 1, 0x90"),  # the call ends past 96 bytes
        "call *slot(%rip); cmpl $0x321cba00, mark(%rip); .fill 96, 1, 0x90",
        None,
    ]
    stubs = dict(zip(STUBS, odd, strict=False)) | {"cuOfALaterDriver": "ret; .fill 96, 1, 0x90"}
    path = libcuda.build(
        tmp_path / "l", stubs | {"cuCheckpointProcessLock": None}, ["ioctl", "read"]
    )
    found = run("protocol", "inspect", path, "--json")
    imports = {"write", "mmap or mmap64", "munmap", "memcpy or memmove"}
    assert missing(found) == {*stubs, "cuCheckpointProcessLock", *imports}
    assert "tracing and the accelerator: MISSING (2 of 6)" in run("protocol", "inspect", path)


def test_cut_files_and_other_files_are_refused(good, run, tmp_path):
    def refusal(path):
        assert run("protocol", "inspect", path, status=1) == ""
        return run.errors

    whole = good.read_bytes()
    for length in (3, 40, 100, len(whole) // 2, len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:length])
        assert "is cut short" in refusal(tmp_path / "cut")
    other = libcuda.build(tmp_path / "libcuda.so.1", soname="libcudadebugger.so.1")
    assert "is not libcuda: it is libcudadebugger.so.1" in refusal(other)
    assert "not a shared library" in refusal(__file__)
    os.mkfifo(tmp_path / "pipe")
    assert all("is not a file" in refusal(path) for path in (tmp_path, tmp_path / "pipe"))
    assert "No such file" in refusal(tmp_path / "none")


def test_damage_gives_an_answer_or_an_error(good, tmp_path):
    pick, refused = random.Random(1), 0
    for _ in range(60):
        data = bytearray(good.read_bytes())
        for _ in range(12):
            data[pick.randrange(4, 1500)] = pick.randrange(256)
        (tmp_path / "damaged").write_bytes(data)
        try:
            inspect(tmp_path / "damaged")
        except Error:
            refused += 1
    assert refused


def test_nvidias_own_files(run):
    if not (paths := glob.glob(os.environ.get("CKPTSCOPE_TEST_LIBCUDA", ""))):
        pytest.skip("needs NVIDIA's libcuda: set CKPTSCOPE_TEST_LIBCUDA")
    for path in paths:
        found = run("protocol", "inspect", path, "--json")
        assert not missing(found) and found["version_from"] == "contents"
        assert os.path.realpath(path).endswith(found["libcuda"])
