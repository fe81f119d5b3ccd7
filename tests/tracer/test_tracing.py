"""`ckptscope.trace` and `ckptscope.tracing`, and what becomes of their outputs."""

import pickle
import subprocess
import sys
import threading

import pytest

import ckptscope
from ckptscope.checkpoint.shim import channel
from support.standin import TARGET


def test_a_program_is_traced_to_its_end(world, tmp_path):
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    traced = ckptscope.trace([*TARGET, "1"], tmp_path / "t.ckpt", env=world.env, **quiet)
    assert (traced.returncode, traced.written, traced.warnings) == (0, True, [])
    assert len(ckptscope.open(traced.path).calls) == traced.calls > 0
    assert pickle.loads(pickle.dumps(traced)) == traced and traced.seconds > 0


def test_a_trace_can_be_cancelled(tmp_path):
    (cancel := threading.Event()).set()
    with pytest.raises(ckptscope.Cancelled):
        ckptscope.trace(["sleep", "100"], tmp_path / "t.ckpt", cancel=cancel)
    assert "cancelled" in ckptscope.open(tmp_path / "t.ckpt").warnings[0]


def test_a_running_process_is_traced_for_a_block(world, tmp_path):
    process = ckptscope.Process(world.start("run", mib=1).pid)
    with ckptscope.tracing(process.pid, tmp_path / "t.ckpt") as traced:
        process.lock()
        process.unlock()
    assert list(ckptscope.open(traced.path).phases["name"]) == ["lock", "unlock"]
    assert traced.calls and not channel.ask(process.pid).record_folder


def test_a_script_is_not_taken_for_the_output(world, tmp_path):
    (script := tmp_path / "s.py").write_text("print('ran')")
    done = world.ckptscope("trace", "-o", script, "--", sys.executable, script, status=1)
    assert "not a capture" in done.stderr and not done.stdout
    assert script.read_text() == "print('ran')"


def test_a_typo_does_not_cost_the_earlier_capture(world, tmp_path):
    good = tmp_path / "good.ckpt"
    world.ckptscope("trace", "-o", good, "--", *TARGET, 1, input="")
    before = good.read_bytes()
    done = world.ckptscope("trace", "-o", good, "--", sys.executable, "typo.py", status=2)
    assert "is as it was" in done.stderr and good.read_bytes() == before
    assert list(tmp_path.iterdir()) == [good]
    world.ckptscope("trace", "-o", good, "--", *TARGET, 1, input="os._exit(3)\n", status=3)
    assert good.read_bytes() != before  # a failure that has calls to show is worth a capture
