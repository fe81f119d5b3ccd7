"""The image and the protocol of the real driver. Run these with `scripts/test -m gpu -s`."""

import ast
import json
import os
import shutil
import subprocess
import sys
import zlib
from contextlib import ExitStack

import pytest

from ckptscope.image.live import LiveImage
from support.counter import ask, edit_the_counter
from support.standin import CKPTSCOPE, ROOT, TARGET

pytestmark = pytest.mark.gpu
RUN = [*CKPTSCOPE, "run", "--"]


def ckptscope(*arguments):
    command = [*CKPTSCOPE, *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def start():
    with ExitStack() as stack:

        def started(*command):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            program = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(program.kill)
            return program

        yield started


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("under", "flags", "bounds"),
    [(RUN, ["-Xfatbin=-compress-all"], "shim"), ([], [], "driver")],
    ids=["shim-compressed", "no-shim"],
)
def test_the_counter_is_found_and_edited(start, tmp_path, under, flags, bounds):
    binary, source = tmp_path / "counter", ROOT / "tests" / "gpu" / "counter.cu"
    subprocess.run(["nvcc", "-arch=native", *flags, "-o", binary, source], check=True)
    assert edit_the_counter(ckptscope, start(*under, binary), binary) == bounds


def test_allocations_lie_where_the_map_says(start, tmp_path):
    program = start(*RUN, *TARGET, "16")
    pid = int(program.stdout.readline())
    blocks = ast.literal_eval(ask(program, "allocate(6 << 20) or allocate(32 << 20) or blocks"))
    ckptscope("cycle", "--pid", pid, "--fast", "-o", capture := tmp_path / "cycle.ckpt")
    ckptscope("toggle", "--pid", pid)
    mapped = json.loads(ckptscope("image", "map", "--pid", pid, "--capture", capture, "--json"))
    with LiveImage(pid) as image:
        for address, (length, crc) in blocks.items():
            (home,) = [
                each
                for each in mapped["allocations"]
                if 0 <= address - (each["gpu_address"] or 0) < each["bytes"]
            ]
            offset = home["offset"] + address - home["gpu_address"]
            assert zlib.crc32(image.read(offset, length)) == crc


def test_this_driver_speaks_the_protocol(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    found = json.loads(ckptscope("protocol", "check", "--json"))
    print(found)
    assert not [change for change in found["changes"] if change["section"] == "protocol"]
    print(forgotten := found["forgotten"])
    lost_mode = any("PREEMPTION_MODE" in name for name in forgotten["settings"])
    assert forgotten["preemptible"] is not lost_mode and forgotten["preemptible"] is not None
    assert found["use_pipe"] and found["fast_cycle"]["accelerated_bytes"] > 64 << 20


@pytest.mark.parametrize("name", ["1-counter", "2-phases", "3-protocol"])
def test_notebooks_run_live(name):
    runner, notebook = ROOT / "tests/support/notebook.py", ROOT / "notebooks" / f"{name}.ipynb"
    command, env = [sys.executable, runner, notebook], os.environ | {"MPLBACKEND": "agg"}
    output = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.startswith("Running live")
