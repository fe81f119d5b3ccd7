"""The client of either version drives a process that has the other's shim."""

import json
import subprocess
import sys

import pytest

from support.standin import CKPTSCOPE, MIB, ROOT, TARGET, Target

RELEASE = "3b545dbfd6f555db10426084fcf0421934bf6e03"  # 0.1.0


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The command of that release, built from the project's history."""
    folder = tmp_path_factory.mktemp("release")
    try:
        git = ["git", "-C", ROOT, "archive", RELEASE]
        archive = subprocess.run(git, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs git, and a clone whose history reaches back to release 0.1.0")
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    flags = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE"]
    sources = [*folder.glob("shims/*.c"), "-Wl,-z,now,-z,nodelete", "-l:libdl.so.2"]
    shim = folder / "src" / "ckptscope" / "libckptscope.so"
    subprocess.run(["cc", *flags, "-o", shim, *sources], check=True)
    # -S keeps this version out of sight. The operating commands need no other package.
    return ["env", f"PYTHONPATH={folder / 'src'}", sys.executable, "-S", "-P", "-m", "ckptscope"]


def client_of(world, command):
    def run(*arguments, status=0):
        done = world.run([*command, *arguments])
        assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
        return json.loads(done.stdout) if "--json" in arguments else done.stdout.strip()

    return run


@pytest.mark.parametrize("old_part", ["shim", "client"])
def test_the_other_versions_shim_is_driven(world, released, old_part):
    starter, driver = (released, CKPTSCOPE) if old_part == "shim" else (CKPTSCOPE, released)
    own, other = client_of(world, starter), client_of(world, driver)
    assert own("shim") != other("shim")
    target = Target(world.popen([*starter, "run", "--", *TARGET, 16]))
    pid = ["--pid", target.pid]
    other("boost", *pid, "--keep", "--threads", 2)
    other("prepare", *pid, "--size", "32MiB")
    assert other("suspend", *pid, "--json")[0]["state"] == "checkpointed"
    assert other("image", "read", *pid, "--offset", 0, "--json")["bounds"] == "shim"
    world.set("free", MIB)
    other("resume", *pid, status=1)
    world.set("free", 1024 * MIB)
    other("resume", *pid)
    status = other("status", *pid, "--json")
    assert status["accelerated_bytes"] > 16 * MIB and status["kept_bytes"] > 16 * MIB
    assert status["phases"]["checkpoint"]["reused_buffer"] and target.intact()
    for first, second in ((own, other), (other, own)):  # and one finishes what the other began
        first("suspend", *pid)
        second("resume", *pid)
    assert other("state", *pid) == "running" and target.intact()
