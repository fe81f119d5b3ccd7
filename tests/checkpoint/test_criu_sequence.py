"""The calls that CRIU's CUDA plugin makes, with the other threads frozen in libc's locks."""

import subprocess
from pathlib import Path

from ckptscope.checkpoint.shim import channel
from support import freezer
from support.operating import UTILITY
from support.standin import MIB, compile_c


def test_the_plugins_calls_pass_twice_and_are_accelerated(world, tmp_path):
    source, gate = Path(__file__).with_name("stuck.c"), tmp_path / "gate"
    outer = compile_c(tmp_path / "outer.so", "-shared", "-fPIC", "-pthread", source, "-ldl")
    inner = compile_c(tmp_path / "inner.so", "-shared", "-fPIC", "-DINNER", source, outer)
    (tmp_path / "cuda-checkpoint").symlink_to(UTILITY)
    target = world.start("run", "--keep", "--threads", 2, env={"MALLOC_ARENA_MAX": "1"})

    def plugin(*arguments, room=127):
        command = [tmp_path / "cuda-checkpoint", *map(str, arguments)]
        both = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, env=world.env, check=True, timeout=20, **both).stdout[:room]

    def act(action, *more):
        assert plugin("--action", action, "--pid", target.pid, *more) == b""

    def restore_tid():
        return int(plugin("--get-restore-tid", "--pid", target.pid))

    assert b"--action" in plugin("-h", room=2047)
    assert target.ask(f"ctypes.CDLL('{outer}').get_stuck(b'{inner}', b'{gate}')") == "stuck"
    for _ in range(2):
        assert plugin("--get-state", "--pid", restore_tid()) == b"running\n"
        act("lock", "--timeout", 10000)
        with freezer.frozen(target.pid) as held:
            with freezer.running(restore_tid()):
                act("checkpoint")
            assert freezer.threads(target.pid) == held
            with freezer.running(restore_tid()):
                act("restore")
                act("unlock")
            assert freezer.threads(target.pid) == held
        shim = channel.ask(target.pid)
        assert [o.accelerated_bytes >= 16 * MIB for o in shim.outcomes.values()] == [True, True]
        assert shim.kept_bytes == 0
    gate.touch()
    assert target.popen.stdout.readline() == "0\n"
    assert target.intact()
