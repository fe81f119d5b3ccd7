import re

from ckptscope.cli._main import commands


def test_every_command_is_listed_once_under_its_job(world):
    shown = world.ckptscope("--help").stdout
    listed = re.findall(r"^  (\w+) +[A-Z]", shown, re.M)
    assert sorted(listed) == commands()
    assert listed[:5] == ["serve", "run", "suspend", "resume", "doctor"]
    assert re.findall(r"^([A-Z][\w ]+):$", shown, re.M) == [
        "Start here",
        "Serve",
        "Operate",
        "Study",
    ]


def test_a_wrong_command_is_named_with_the_right_ones(world):
    said = world.ckptscope("suspnd", "--pid", 1, status=2).stderr
    assert "suspnd" in said and "suspend" in said
