"""The notebooks of the investigation run from their bundled data, and show real results."""

import json
import re
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from ckptscope.tracer.capture.reader import CaptureFile
from support import cubin
from support.standin import ROOT

FOLDER = ROOT / "notebooks"
ENDINGS = {
    "1-counter": "answers 424243",
    "2-phases": "still works: 101",
    "3-protocol": "'101'",
    "4-speed": "of the floor",
}
BUNDLED_ONLY = {"5-libcuda-590": "15 of 15 cycles with 590 were verified"}
PRIVATE = re.compile(rb"/(home|root|work|opt)/|GPU-(?!00112233)[0-9a-f]{8}-")


def plots(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return sum("image/png" in output.get("data", {}) for output in outputs)


@pytest.mark.parametrize("name", ENDINGS | BUNDLED_ONLY)
def test_it_runs_without_a_gpu_and_is_committed_with_its_plots(name, monkeypatch):
    monkeypatch.setenv("CKPTSCOPE_LAB", "bundled")
    notebook = nbformat.read(FOLDER / f"{name}.ipynb", 4)
    committed = plots(notebook)
    NotebookClient(notebook, resources={"metadata": {"path": FOLDER}}).execute()
    assert plots(notebook) == committed > 0
    assert "Playing back a real run on NVIDIA" in notebook.cells[1].outputs[0].text
    assert (ENDINGS | BUNDLED_ONLY)[name] in notebook.cells[-1].outputs[-1].text


@pytest.mark.parametrize("name", ENDINGS)
def test_it_runs_live_on_the_stand_in(world, name):
    kernels = cubin.cubin(increment=cubin.code(1), spin=cubin.code(2))
    (world.folder / "cubin").write_bytes(kernels)
    world.set("free", 260 << 20)  # the sweep sizes itself by this
    command = [sys.executable, ROOT / "tests/support/notebook.py", FOLDER / f"{name}.ipynb"]
    done = world.run(command, env={"MPLBACKEND": "agg"})
    assert done.stdout.startswith("Running live") and ENDINGS[name] in done.stdout, done.stderr


def test_the_bundled_data_names_no_machine():
    captures = [CaptureFile(path) for path in FOLDER.glob("data/*/*.ckpt")]
    texts = [json.dumps([capture.meta, capture.paths]).encode() for capture in captures]
    texts += [block.parts for capture in captures for block in capture.blocks()]
    texts += [path.read_bytes() for path in FOLDER.glob("data/*/*.json")]
    assert captures and not [match[0] for text in texts if (match := PRIVATE.search(text))]
