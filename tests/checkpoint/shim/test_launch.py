"""`ckptscope.launch`."""

import subprocess

import pytest

import ckptscope
from ckptscope.checkpoint.shim import channel
from support.standin import TARGET, Target

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}


def test_a_launched_program_has_the_accelerator_and_its_options(world):
    with ckptscope.launch([*TARGET, "4"], keep=True, threads=3, env=world.env, **PIPES) as program:
        target = Target(program)
        shim = channel.ask(program.pid)
        assert shim.fast and shim.keep
        assert target.ask("os.environ['CKPTSCOPE_THREADS']") == "3"


def test_options_become_variables_and_leave_the_others(tmp_path):
    env = {"PATH": "/usr/bin:/bin", "CKPTSCOPE_THREADS": "5"}
    with ckptscope.launch(["env"], direct=True, store=tmp_path / "new", env=env, **PIPES) as shown:
        variables = dict(line.rstrip().split("=", 1) for line in shown.stdout)
    assert variables.pop("LD_PRELOAD").endswith(channel.LIBRARY)
    assert variables == env | {"CKPTSCOPE_DIRECT": "1", "CKPTSCOPE_STORE": str(tmp_path / "new")}
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700


def test_a_program_is_looked_for_where_it_will_run(tmp_path):
    (tmp_path / "mine").symlink_to("/bin/true")
    assert ckptscope.launch(["./mine"], cwd=tmp_path).wait() == 0
    assert ckptscope.launch(["mine"], env={"PATH": str(tmp_path)}).wait() == 0


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("true", {}, "list of words"),
        ([], {}, "list of words"),
        (["no-such-program"], {}, "not found"),
        (["true"], {"threads": 0}, "number of threads"),
        (["true"], {"spill": "/var/tmp"}, "go together"),
        (["true"], {"spill": "/var/tmp", "max_ram": "lots"}, "not a size"),
        (["true"], {"spill": "/var/tmp", "max_ram": "1GiB", "direct": True}, "does not spill"),
        (["true"], {"keep": True, "skip_zeros": True}, "Choose one"),
        (["true"], {"store": "/etc/passwd"}, "Cannot keep a store"),
    ],
)
def test_bad_input_is_refused_without_naming_a_flag(command, options, message):
    with pytest.raises(ckptscope.Error, match=message) as caught:
        ckptscope.launch(command, **options)
    assert "--" not in str(caught.value)
