"""cycle, ceiling, sweep and demo, against the stand-in driver."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from ckptscope import Process
from ckptscope.analysis.breakdown import breakdowns
from ckptscope.analysis.scaling import Sweep
from ckptscope.checkpoint.shim import channel
from ckptscope.cli._main import commands, main
from ckptscope.tracer.capture.reader import CaptureFile
from support.standin import CKPTSCOPE, MIB, TARGET, wait_for

ALL_MODES = ["stock", "fast", "kept", "direct", "direct-kept"]
NO_GPU = {"LD_LIBRARY_PATH": "", "LD_PRELOAD": "", "CUDA_VISIBLE_DEVICES": ""}


def test_compare_runs_each_mode_in_one_process_and_accounts_for_all_the_time(world, tmp_path):
    capture, page = tmp_path / "c.ckpt", tmp_path / "c.html"
    arguments = ["--size", "24MiB", "--compare", "--repeat", 2, "-o", capture, "--report", page]
    found = json.loads(world.ckptscope("cycle", *arguments, "--json").stdout)
    assert [cycle["mode"] for cycle in found["cycles"]] == ALL_MODES * 2
    assert all(mode["verified"] and mode["runs"] == 2 for mode in found["modes"].values())
    for cycle in found["cycles"]:
        assert list(cycle["phases"]) == ["lock", "checkpoint", "restore", "unlock"]
        for phase in cycle["phases"].values():
            assert sum(phase["parts_ns"].values()) == phase["duration_ns"]
        if not cycle["mode"].startswith("direct"):
            restore = cycle["phases"]["restore"]
            # The data and the context, and under 1 MiB of the direct path's own workspace.
            assert restore["copied_bytes"] // MIB == 28
            small = restore["copied_bytes"] - restore["accelerated_bytes"]
            assert restore["accelerated_bytes"] == 0 if cycle["mode"] == "stock" else small < 4096
    assert len(CaptureFile(capture).meta["processes"]) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["c.ckpt", "c.html"]


@pytest.mark.parametrize("command", ["cycle", "watch", "replay"])
def test_an_unlock_that_fails_once_leaves_nobody_locked(world, tmp_path, command):
    target, capture = world.start("run", mib=2), tmp_path / "c.ckpt"
    if command == "replay":
        world.ckptscope("cycle", "--pid", target.pid, "-o", capture)
    world.faults("flaky-unlock", pid=target.pid)
    world.run([*CKPTSCOPE, command, *capture.parent.glob("*.ckpt"), "--pid", target.pid])
    assert len(world.commands(target.pid)) > 4
    assert Process(target.pid).state() == "running" and target.intact()


def test_one_flipped_bit_fails_the_verification(world):
    world.faults("flip-a-bit")
    assert "1 words were wrong" in world.ckptscope("cycle", "--size", "8MiB", status=1).stderr


@pytest.mark.parametrize("under", ["run", "trace"])
def test_a_process_of_run_or_trace_is_cycled_and_left_as_it_was(world, tmp_path, under):
    options = ["--keep"] if under == "run" else ["-o", tmp_path / "whole.ckpt"]
    target = world.start(under, *options)
    before = channel.ask(target.pid)
    for _ in range(2):
        done = world.ckptscope("cycle", "-p", target.pid, "--compare", "--repeat", 1, "--json")
        assert [c["mode"] for c in json.loads(done.stdout)["cycles"]] == ["stock", "fast", "kept"]
    after = channel.ask(target.pid)
    assert (after.fast, after.keep, after.record_folder) == (
        before.fast,
        before.keep,
        before.record_folder,
    )
    assert target.intact() and target.finish() == 0
    if under == "trace":
        whole = json.loads(world.ckptscope("report", tmp_path / "whole.ckpt", "--json").stdout)
        assert len(whole[0]["cycles"]) == 6


def test_a_tree_is_locked_as_one_before_any_of_it_is_checkpointed(world, tmp_path):
    script = 'exec 3<&0; "$@" <&3 & "$@" <&3 & wait'
    launcher = world.popen([*CKPTSCOPE, "run", "--", "sh", "-c", script, "sh", *TARGET, 8])
    pids = [int(launcher.stdout.readline()) for _ in range(2)]
    world.ckptscope("cycle", "--pid", launcher.pid, "--tree", "--fast", "-o", tmp_path / "t.ckpt")
    phases = [found.phase for found in breakdowns(CaptureFile(tmp_path / "t.ckpt"))]
    assert [phase.name for phase in phases][::2] == ["lock", "checkpoint", "restore", "unlock"]
    assert {phase.pid for phase in phases} == set(pids)
    assert [Process(pid).state() for pid in pids] == ["running"] * 2


@pytest.mark.parametrize("ready", [["--ready-line", "loaded"], ["--ready-after", "1.5"]])
def test_a_program_is_cycled_once_it_is_ready_and_then_stopped(world, ready):
    script = 'printf "\\033[31m"; (sleep 0.7; echo "\'loaded\'"; sleep 60) | "$@"'
    done = world.ckptscope("cycle", "--fast", *ready, "--", "sh", "-c", script, "sh", *TARGET, 8)
    assert "accelerated" in done.stdout and "\x1b" not in done.stderr
    pid = re.search(r"\\x1b\[31m(\d+)", done.stderr)[1]
    wait_for(lambda: not Path(f"/proc/{pid}/fd/0").exists())


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--", "false"], 1, "exited with status 1 before it was ready"),
        (["--", "no-such-program"], 1, "not found"),
        (["--ready-after", "0", "--", "sleep", "60"], 1, "not a CUDA process"),
        (["--ready-timeout", "0.2", "--ready-line", "x", "--", "sleep", "60"], 1, "did not print"),
        (["--pid", "4194305"], 1, "no process 4194305"),
        (["--pid", os.getpid()], 1, "not a CUDA process"),
        (["--size", "1TiB"], 1, "OUT_OF_MEMORY"),
        (["--size", "0"], 2, "not a size"),
        (["--size", "1GiB", "--pid", "1"], 2, "only one of"),
        (["--ready-after", "1"], 2, "need a program"),
        (["-o", "/no/such/folder/c"], 1, "no folder"),
    ],
)
def test_bad_input_gets_a_clear_error_and_spares_an_earlier_capture(
    world, tmp_path, arguments, status, message
):
    world.set("free", 900 * MIB)
    (earlier := tmp_path / "earlier.ckpt").write_text("precious")
    assert message in world.ckptscope("cycle", "-o", earlier, *arguments, status=status).stderr
    assert earlier.read_text() == "precious" and os.listdir(tmp_path) == [earlier.name]


def test_the_pipe_is_not_used_for_the_shim_where_it_is_not_trusted(world):
    target = world.start("run")
    for command in ("cycle", "status", "boost", "prepare"):
        done = world.ckptscope(
            command, "-p", target.pid, status=1, env={"CKPTSCOPE_BACKEND": "api"}
        )
        assert "protocol check" in done.stderr


def test_the_wrong_state_is_refused_and_left_alone(world):
    target = world.start("run")
    Process(target.pid).lock()
    assert "it is locked" in world.ckptscope("cycle", "--pid", target.pid, status=1).stderr
    assert Process(target.pid).state() == "locked"


def test_a_failed_checkpoint_is_unlocked_again(world):
    target = world.start("run")
    world.faults("fail-checkpoint")
    assert "304" in world.ckptscope("cycle", "--pid", target.pid, status=1).stderr
    assert Process(target.pid).state() == "running" and target.intact()


@pytest.mark.parametrize("phase", ["checkpoint", "restore"])
def test_a_target_that_dies_leaves_an_error_and_a_capture_that_says_so(world, tmp_path, phase):
    world.faults(f"die-{phase}")
    done = world.ckptscope("cycle", "--size", "8MiB", "--fast", "-o", tmp_path / "c", status=1)
    assert "died" in done.stderr
    told = world.ckptscope("report", tmp_path / "c", "-o", tmp_path / "c.html").stderr
    assert "cut short" in told and f"A {phase} got no reply" in told


def test_the_restore_waits_for_gpu_memory(world):
    target = world.start("run")
    world.faults("hold-checkpoint")
    cycle = world.popen([*CKPTSCOPE, "cycle", "--pid", target.pid], stderr=subprocess.PIPE)
    world.holding()
    world.set("free", MIB)
    world.faults()
    next(line for line in cycle.stderr if "Waiting" in line)
    world.set("free", 1000 * MIB)
    assert cycle.wait() == 0 and target.intact()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("phase", ["checkpoint", "restore"])
def test_an_interrupt_leaves_the_process_running_with_its_data(world, phase, number):
    target = world.start("run")
    world.faults(f"hold-{phase}")
    cycle = world.popen(
        [*CKPTSCOPE, "cycle", "-p", target.pid, "--compare"], stderr=subprocess.PIPE
    )
    world.holding()
    os.killpg(cycle.pid, number)
    next(line for line in cycle.stderr if "Interrupted" in line)
    os.killpg(cycle.pid, number)  # and again, as people do
    world.faults()
    assert cycle.wait() == 130 and "Traceback" not in cycle.stderr.read()
    assert Process(target.pid).state() == "running" and target.intact()
    assert channel.ask(target.pid).fast


def test_ctrl_c_does_not_reach_a_program_that_we_started_and_it_lives_on(world):
    world.faults("hold-checkpoint")
    command = [*CKPTSCOPE, "cycle", "--fast", "--ready-line", "", "--ready-after", "0.5"]
    cycle = world.popen([*command, "--", *TARGET, 8], stderr=subprocess.PIPE)
    pid = world.holding()
    try:
        os.killpg(cycle.pid, signal.SIGINT)
        world.faults()
        log = Path(re.search(r"output goes to (\S+)\.$", cycle.stderr.read(), re.M)[1])
        assert cycle.wait() == 130
        print("'intact:', check() == 0", file=cycle.stdin, flush=True)  # it shares our input
        assert "True" in wait_for(log.read_text)
        log.unlink()
    finally:
        os.kill(pid, signal.SIGKILL)


def test_ceiling_measures_four_rates(world):
    rates = json.loads(world.ckptscope("ceiling", "--size", "4MiB", "--json").stdout)
    names = ("pinned_out", "pinned_in", "pageable_out", "pageable_in")
    assert list(rates) == [f"{name}_bytes_per_s" for name in names] and min(rates.values()) > 0


def test_without_a_gpu_the_error_points_to_the_demo(world):
    assert "ckptscope demo" in world.ckptscope("cycle", status=1, env=NO_GPU).stderr


def test_without_a_gpu_the_demo_shows_a_real_recording_and_says_so(world, tmp_path):
    said = world.ckptscope("demo", env=NO_GPU, cwd=tmp_path).stdout
    page = (tmp_path / "ckptscope-demo" / "report.html").read_text()
    for text in (said, page):
        assert "this is a recording, made on a real NVIDIA H" in text and "times as fast" in text


def test_with_a_gpu_the_demo_measures(world, tmp_path):
    world.set("free", 260 * MIB)
    found = json.loads(world.ckptscope("demo", "-o", tmp_path, "--json").stdout)
    assert (found["recording"], found["gpu"]) == (False, "Stand-in (not a GPU)")
    assert list(found["modes"]) == ALL_MODES


def test_a_sweep_runs_every_mode_and_can_be_loaded_again(world, tmp_path):
    modes = ["stock", "huge-pages", "article", "fast", "floor", "prepared", "skip-zeros"]
    arguments = ["--sizes", "8MiB,64MiB", "--modes", ",".join(modes), "--repeat", 1, "--zeros", 75]
    done = world.ckptscope("sweep", *arguments, "--json", "--plot", tmp_path / "sweep.png")
    large = {s.mode: s for s in Sweep.from_json(json.loads(done.stdout)).samples[len(modes) :]}
    assert list(large) == modes
    assert [s.verified for s in large.values()] == [None if m == "floor" else True for m in modes]
    assert [s.accelerated_bytes for s in large.values()] == [0] * 3 + [68 * MIB] * 4
    assert large["skip-zeros"].peak_bytes < 48 * MIB < large["fast"].peak_bytes
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


def test_every_command_has_help_with_an_example(capsys):
    for name in commands():
        with pytest.raises(SystemExit):
            main([name, "--help"])
        assert re.search(rf"Examples?:\s+.*ckptscope {name}\b", capsys.readouterr().out), name
