"""Errors name the real cause, and a remedy that works."""

import shlex
from pathlib import Path

import pytest

from ckptscope.checkpoint.driver import verdicts
from ckptscope.errors import Error
from ckptscope.experiments.measure.demo import RECORDING
from ckptscope.tracer.capture.reader import CaptureFile


def follow(world, *arguments):
    """Runs a command that must fail, then the command that it suggests, and returns its name."""
    suggested = shlex.split(world.ckptscope(*arguments, status=1).stderr.split("`")[-2])
    world.ckptscope(*suggested[1:])
    return suggested[1]


@pytest.mark.parametrize("command", [["cycle"], ["watch"], ["replay", RECORDING]])
def test_the_way_back_to_running(world, command):
    pid = world.start(mib=1).pid
    for step, remedy in (("lock", "unlock"), ("toggle", "resume")):
        world.ckptscope(step, "--pid", pid)
        assert follow(world, *command, "--pid", pid) == remedy


def test_the_way_to_an_image_and_to_a_prepared_buffer(world):
    pid = world.start("run", mib=1).pid
    assert follow(world, "image", "map", "--pid", pid) == "toggle"
    assert follow(world, "prepare", "--pid", pid) == "resume"
    world.ckptscope("lock", "--pid", pid)
    assert follow(world, "image", "map", "--pid", pid) == "checkpoint"


def test_a_replay_says_that_its_target_died(world):
    pid = world.start("run", mib=1).pid
    world.faults("die-restore", pid=pid)
    errors = world.ckptscope("replay", RECORDING, "--pid", pid, status=1).stderr
    assert f"Process {pid} died" in errors and "dmesg" in errors


def test_tidying_up_after_a_death_does_not_blame_the_driver(world):
    pid = world.start("run", mib=1).pid
    world.faults("die-restore", pid=pid)
    errors = world.ckptscope("cycle", "--compare", "--pid", pid, status=1).stderr
    assert f"Process {pid} died" in errors and "protocol" not in errors


def test_a_folder_with_a_space_is_quoted(tmp_path):
    (folder := tmp_path / "a b").mkdir()
    with pytest.raises(Error) as caught:
        CaptureFile(folder)
    assert shlex.split(str(caught.value).split("`")[1])[1:3] == ["import", str(folder)]


def test_somebody_elses_capture(monkeypatch):
    def refuse(*arguments):
        raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as patch, pytest.raises(Error, match="its owner"):
        patch.setattr(Path, "open", refuse)
        CaptureFile(RECORDING)


def test_a_verdict_with_nowhere_to_go(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "file"))
    with pytest.raises(Error, match="Set XDG_STATE_HOME"):
        verdicts.remember("abcd", True, None)
