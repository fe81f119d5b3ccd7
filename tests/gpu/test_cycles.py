"""The real driver. Run these with `scripts/test -m gpu -s`."""

import ctypes
import importlib.util
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.standin import CKPTSCOPE

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(400)]


def ckptscope(*arguments):
    done = subprocess.run([*CKPTSCOPE, *map(str, arguments)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def test_every_mode_keeps_the_data():
    found = ckptscope("cycle", "--size", "300000007", "--compare", "--repeat", 1, "--json")
    print(found["modes"], found["warnings"])
    modes = ["stock", "fast", "kept", "direct", "direct-kept"]
    assert [(c["mode"], c["verified"]) for c in found["cycles"]] == [(m, True) for m in modes]
    assert found["dropped"] == 0


@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_pytorch_logits_survive_a_cycle_driven_by_nvidias_api():
    cuda = ctypes.CDLL("libcuda.so.1")
    assert cuda.cuInit(0) == 0
    command = [
        *CKPTSCOPE,
        "run",
        "--keep",
        "--",
        sys.executable,
        Path(__file__).with_name("llama.py"),
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as model:
        try:
            before = model.stdout.readline()
            assert len(before.strip()) == 64
            for kept in (False, True):
                for step in ("Lock", "Checkpoint", "Restore", "Unlock"):
                    began = time.monotonic()
                    no_options = ctypes.create_string_buffer(64)
                    assert getattr(cuda, f"cuCheckpointProcess{step}")(model.pid, no_options) == 0
                    print(f"kept={kept} {step} {time.monotonic() - began:.2f} s")
                model.stdin.write(b"\n")
                model.stdin.flush()
                assert model.stdout.readline() == before
                phases = ckptscope("status", "--pid", model.pid, "--json")["phases"]
                print(phases)
                assert phases["checkpoint"]["reused_buffer"] == kept
                assert all(phase["accelerated_bytes"] > 12 << 30 for phase in phases.values())
        finally:
            model.kill()
