"""run, shim, boost and prepare."""

import json
import os
import shutil
import signal
import sys

import pytest

from ckptscope.checkpoint.host import procfs
from ckptscope.checkpoint.shim import channel
from support.standin import CKPTSCOPE, MIB, TARGET, Target

AS_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="attaching needs ptrace")


def toggle_twice(world, pid):
    for _ in range(2):
        world.ckptscope("toggle", "--pid", pid)
    return json.loads(world.ckptscope("status", "--pid", pid, "--json").stdout)


def test_run_becomes_the_program_and_keeps_other_preloads(world):
    script = "echo $$ $LD_PRELOAD; grep SigIgn /proc/$$/status; exit 7"
    program = world.popen([*CKPTSCOPE, "run", "--", "sh", "-c", script])
    pid, preloads, _, ignored = program.stdout.read().split()
    assert (int(pid), program.wait()) == (program.pid, 7)
    assert preloads == f"{world.ckptscope('shim').stdout.strip()}:{world.env['LD_PRELOAD']}"
    assert not int(ignored, 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "name the program"),
        (["--", "no-such-program"], 1, "not found"),
        (["--", "/etc/passwd"], 1, "not executable"),
        (["--spill", "/tmp", "--", "true"], 2, "go together"),
        (["--spill", "/tmp", "--max-ram", "1MiB", "--", "true"], 2, "at least 64.0 MiB"),
        (["--spill", "/dev/shm", "--max-ram", "1GiB", "--", "true"], 1, "itself in memory"),
        (["--spill", "/no/such", "--max-ram", "1GiB", "--", "true"], 1, "No such file"),
        (["--keep", "--skip-zeros", "--", "true"], 2, "--keep spends"),
        (["--max-ram", "lots", "--", "true"], 2, "not a size"),
    ],
)
def test_run_refuses_bad_input(world, arguments, status, message):
    assert message in world.ckptscope("run", *arguments, status=status).stderr


@pytest.mark.parametrize(
    ("name", "value"), [("FAST", "0"), ("KEEP", "1"), ("THREADS", "3"), ("SKIP_ZEROS", "1")]
)
def test_run_leaves_the_callers_settings(world, name, value):
    name = f"CKPTSCOPE_{name}"
    assert world.ckptscope("run", "--", "printenv", name, env={name: value}).stdout == f"{value}\n"


def test_a_copy_of_the_shim_works_with_nothing_but_ld_preload(world, tmp_path):
    copy = world.ckptscope("shim", "--copy", tmp_path / "new" / "folder").stdout.strip()
    assert os.stat(copy).st_mode & 0o777 == 0o755
    target = world.start(env={"LD_PRELOAD": f"{copy}:{world.env['LD_PRELOAD']}"})
    assert toggle_twice(world, target.pid)["accelerated_bytes"] > 20 * MIB and target.intact()


def test_prepare_copes_with_growth_and_can_be_released(world):
    target = world.start("run")
    assert "--size" in world.ckptscope("prepare", "--pid", target.pid, status=1).stderr
    world.set("used", f"{target.pid} {20 * MIB}")
    assert "36.0 MiB ready" in world.ckptscope("prepare", "--pid", target.pid).stderr
    assert int(procfs.status(target.pid)["RssAnon"].split()[0]) > 36 * 1024
    target.ask("allocate(40 << 20)")
    assert toggle_twice(world, target.pid)["phases"]["checkpoint"]["reused_buffer"]
    assert target.intact()
    world.ckptscope("prepare", "--pid", target.pid, "--size", "8MiB")
    assert "released 8.0 MiB" in world.ckptscope("prepare", "-p", target.pid, "--release").stderr
    assert channel.ask(target.pid).kept_bytes == 0


def test_prepare_refuses_what_would_not_fit_or_not_be_used(world):
    def refusal(target, size):
        return world.ckptscope("prepare", "--pid", target.pid, "--size", size, status=1).stderr

    target = world.start("run")
    assert "not enough free host memory" in refusal(target, "100TiB")
    world.ckptscope("toggle", "--pid", target.pid)
    assert "it is checkpointed" in refusal(target, "8MiB")
    assert "ckptscope boost" in refusal(world.start(), "8MiB")


@AS_ROOT
def test_boost_accelerates_a_whole_tree_and_leaves_no_thread(world):
    launcher = world.popen(["sh", "-c", '"$@"; true', "sh", *TARGET, 16])
    target = Target(launcher)
    threads = target.threads()
    assert str(target.pid) in world.ckptscope("boost", "--pid", launcher.pid, status=1).stderr
    world.ckptscope("boost", "--pid", launcher.pid, "--tree", "--keep")
    assert target.threads() == threads
    assert not any("frida" in mapping.path for mapping in procfs.mappings(target.pid))
    assert toggle_twice(world, target.pid)["kept_bytes"] > 20 * MIB and target.intact()


@AS_ROOT
def test_cycle_attaches_into_another_mount_namespace(world, tmp_path):
    private_tmp = 'mount --rbind /tmp /mnt && mount -t tmpfs none /tmp && exec "$@"'
    if not str(world.folder).startswith("/tmp/") or world.run(["unshare", "-m", "true"]).returncode:
        pytest.skip("needs mount namespaces, and the tests' files under /tmp")
    inside = {
        key: world.env[key].replace("/tmp/", "/mnt/")
        for key in ("STANDIN_DIR", "LD_PRELOAD", "LD_LIBRARY_PATH")
    }
    script = shutil.copy(TARGET[1], tmp_path).replace("/tmp/", "/mnt/")
    python = os.path.realpath(sys.executable).replace("/tmp/", "/mnt/")
    command = [
        "unshare",
        "-m",
        "sh",
        "-c",
        private_tmp,
        "sh",
        "env",
        *map("=".join, inside.items()),
    ]
    target = Target(world.popen([*command, python, script, 16]))
    found = json.loads(world.ckptscope("cycle", "--pid", target.pid, "--fast", "--json").stdout)
    assert found["cycles"][0]["phases"]["restore"]["accelerated_bytes"] > 20 * MIB
    assert target.intact()
    assert not channel.ask(target.pid).fast  # cycle was not asked to leave it boosted


def test_boost_without_frida_gives_the_line_that_installs_it(world, tmp_path):
    (tmp_path / "frida.py").write_text("raise ImportError")
    done = world.ckptscope(
        "boost", "-p", world.start().pid, status=1, env={"PYTHONPATH": str(tmp_path)}
    )
    assert "pip install '.[attach]'" in done.stderr
