"""`ckptscope-cuda-checkpoint` against what NVIDIA's utility was recorded doing."""

import os
import shutil

import pytest

from ckptscope.checkpoint.driver import service
from support.operating import CASES, UTILITY, states


def test_every_recorded_case_matches(world):
    target = world.start(mib=4)
    ours = {
        "1176": target.pid,
        "1177": service.service_thread(target.pid).tid,
        "1069": world.popen(["cat"]).pid,
        "999999": 4194305,
    }

    def here(text):
        theirs = next((number for number in ours if number in text), None)
        return text.replace(theirs, str(ours[theirs])) if theirs else text

    for case in CASES:
        done = world.run([UTILITY, *map(here, case["args"])])
        expected = case["exit"], here(case["stdout"]), here(case["stderr"])
        assert (done.returncode, done.stdout, done.stderr) == expected, case["name"]
    assert len(CASES) == 14 and target.intact()


def test_other_spellings(world):
    target = world.start(mib=4)
    world.run([UTILITY, "--action=lock", "-t", 500, f"-p{target.pid}"], check=True)
    assert states(target) == ["locked"]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("", "No operation selected"),
        ("--toggle", "Missing pid"),
        ("--toggle --get-state -p 1", "Too many operations"),
        ("--action fly -p 1", "Invalid process state"),
        ("--get-state -t 5 -p 1", "Timeout is only valid"),
        ("--get-state -p ²", "Invalid pid"),
        ("--launch-job python -h", "--launch-job is not supported"),
    ],
)
def test_wrong_usage_is_named(world, arguments, named):
    done = world.run([UTILITY, *arguments.split()], env={"PATH": os.devnull})
    assert done.returncode == 1 and done.stderr.startswith(named) and "Traceback" not in done.stderr


def test_other_flags_go_to_nvidias_utility_but_not_past_the_guard(world, tmp_path):
    link, copy, nvidias = paths = [tmp_path / name / "cuda-checkpoint" for name in "abc"]
    for path in paths:
        path.parent.mkdir()
    link.symlink_to(UTILITY)
    shutil.copy(UTILITY, copy)
    nvidias.write_text('#!/bin/sh\necho "theirs: $*"; exit 7\n')
    nvidias.chmod(0o755)
    env = {"PATH": ":".join(str(path.parent) for path in paths)}
    done = world.run([link, "--launch-job", "serve", "--toggle"], env=env)
    assert (done.returncode, done.stdout) == (7, "theirs: --launch-job serve --toggle\n")

    target = world.start(mib=4)
    world.run([link, "--toggle", "-p", target.pid], check=True)
    restore = [link, "--novel", "--action", "restore", "-p", target.pid]
    assert world.run(restore, env=env).returncode == 7
    nvidias.write_text("#!/bin/sh\necho; read line\n")
    waiting = world.popen(restore, env)
    waiting.stdout.readline()
    assert "is held" in world.ckptscope("resume", "-p", target.pid, "-t", 20, status=1).stderr
    waiting.communicate()
    world.set("free", 1 << 20)
    done = world.run(restore, env=env)
    assert (done.returncode, done.stdout) == (1, "") and "1.0 MiB is free" in done.stderr
