"""`pip install --no-deps` gives the operating commands in about 5 MB."""

import json
import subprocess
import sys

import pytest

from support.standin import ROOT, TARGET, Target

THIRD_PARTY = """
import sys
before = set(sys.modules)
import ckptscope
for name in sys.argv[1:]:
    getattr(ckptscope, name)
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
print(*sorted(loaded - set(sys.stdlib_module_names)))
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A Python that has ckptscope, as pip installs it, and no other package."""
    folder = tmp_path_factory.mktemp("bare")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    install += ["--no-compile", "--ignore-installed", "--prefix", folder, ROOT]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    return folder


def test_it_takes_about_5_mb(bare):
    files = [path for path in bare.glob("lib/*/site-packages/**/*") if path.is_file()]
    assert any(path.name == "libckptscope.so" for path in files)
    assert sum(path.stat().st_size for path in files) < 5_500_000


def test_an_engine_finds_the_cache_plugin(world, bare):
    python = bare / "bin" / "python"
    find = (
        "from importlib.metadata import entry_points as e; print(*e(name='ckptscope_cache').groups)"
    )
    run = [python, "-P", "-m", "ckptscope", "run", "--direct", "--cache-plugin", "--"]
    groups = world.run([*run, python, "-c", find], check=True).stdout.split()
    assert sorted(groups) == ["sglang.srt.plugins", "vllm.general_plugins"]


def test_the_operating_commands_work(world, bare):
    command = [bare / "bin" / "python", "-P", "-m", "ckptscope"]
    target = Target(world.popen([*command, "run", "--keep", "--", *TARGET, 8]))

    def ckptscope(*arguments):
        done = world.run([*command, *arguments, "--pid", target.pid])
        assert done.returncode == 0, done.stderr
        return done.stdout

    for step in ("lock", "checkpoint", "restore", "unlock", "suspend", "resume", "boost", "doctor"):
        ckptscope(step)
    ckptscope("prepare", "--size", "16MiB")
    assert ckptscope("state") == "running\n" and target.intact()
    assert json.loads(ckptscope("status", "--json"))["accelerated_bytes"]


def test_another_command_says_what_it_lacks(world, bare):
    done = world.run([bare / "bin" / "python", "-P", "-m", "ckptscope", "show", "a.ckpt"])
    assert done.returncode == 1 and "pip install" in done.stderr and "Traceback" not in done.stderr


def test_the_operating_api_loads_no_other_package():
    names = ["Process", "Job", "Error", "launch", "Status", "processes", "doctor", "Store"]
    assert subprocess.check_output([sys.executable, "-c", THIRD_PARTY, *names]) == b"ckptscope\n"
