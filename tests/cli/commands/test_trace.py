"""`trace` as its caller sees it."""

import json
import os
import shutil
import signal
import stat
import subprocess

import pytest

from ckptscope.analysis.calls import phases_of
from ckptscope.tracer.capture.reader import CaptureFile
from support.recorded import program, record
from support.standin import CKPTSCOPE, TARGET, Target

WAITING = "print(os.getpid(), flush=True)\nfor line in sys.stdin: print(exec(line), flush=True)"
IN_LIBCUDA = ["rm_alloc", "allocate", "do_cuMemAlloc_v2", "cuMemAlloc_v2"]
CONTROL = "cmd=NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS"


def traced(world, *options, code=WAITING):
    command = [*CKPTSCOPE, "trace", "-o", world.folder / "t.ckpt", *options, "--", *program(code)]
    return Target(world.popen(command, stderr=subprocess.PIPE))


def attached(world, pid, *options):
    command = [*CKPTSCOPE, "trace", "--pid", pid, "-o", world.folder / "t.ckpt", *options]
    tracer = world.popen(command, stderr=subprocess.PIPE)
    assert "Recording process" in tracer.stderr.readline()
    return tracer


def shown(world, *options):
    lines = world.ckptscope("show", world.folder / "t.ckpt", "--json", *options).stdout
    return list(map(json.loads, lines.splitlines()))


def test_status_and_streams_are_the_programs_and_files_are_private(world):
    code = (
        "folder = os.environ['CKPTSCOPE_RECORD']; import glob\n"
        "for path in folder, *glob.glob(folder + '/*.segment'): print(oct(os.stat(path).st_mode))\n"
        "print(input()); sys.exit(7)"
    )
    capture, done = record(world, code, status=7, input="hello\n", umask=0)
    assert done.stdout.split() == ["0o40700", "0o100600", "hello"]
    assert stat.S_IMODE(capture.path.stat().st_mode) == 0o600
    assert capture.meta["clean"] and capture.meta["command"] == program(code)
    assert not list(world.folder.glob("*.parts-*"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_reaches_the_program_and_its_death_is_passed_back(world, number):
    target = traced(world)
    target.popen.send_signal(number)
    assert target.popen.wait(30) == -number
    assert f"killed by signal {number}" in CaptureFile(world.folder / "t.ckpt").warnings[0]


def test_a_program_may_handle_the_signal(world):
    handler = "import signal; signal.signal(signal.SIGINT, lambda *_: os._exit(3))\n"
    target = traced(world, code=handler + WAITING)
    target.popen.send_signal(signal.SIGINT)
    assert target.popen.wait(30) == 3


def test_wrong_usage_leaves_an_earlier_capture_alone(world):
    (output := world.folder / "t.ckpt").write_text("earlier")
    missing = world.ckptscope("trace", "-o", output, "--", "no-such-program", status=1)
    assert "not found" in missing.stderr
    for rest in ([], ["--tree", "--", "true"], ["--pid", os.getpid(), "--", "true"]):
        world.ckptscope("trace", "-o", output, *rest, status=2)
    assert output.read_text() == "earlier"


def test_import_recovers_what_a_killed_trace_left(world):
    target = traced(world)
    target.ask("controls(25)")
    os.killpg(target.popen.pid, signal.SIGKILL)
    target.popen.wait()
    (folder,) = world.folder.glob("t.ckpt.parts-*")
    assert "ckptscope import" in world.ckptscope("show", folder, status=1).stderr
    world.ckptscope("import", folder, "-o", world.folder / "t.ckpt")
    assert len(shown(world, "--name", "*ATTACHED_IDS")) == 26
    assert "stopped before the program" in CaptureFile(world.folder / "t.ckpt").warnings[0]


def test_a_running_process_is_recorded_until_ctrl_c(world):
    target = world.start("run", mib=1)
    tracer = attached(world, target.pid, "--live", "--stacks")
    for _ in range(2):
        world.ckptscope("toggle", "--pid", target.pid)
    assert any(CONTROL in line for line in tracer.stderr)
    tracer.send_signal(signal.SIGINT)
    assert "Traceback" not in tracer.stderr.read() and tracer.wait(30) == 0
    phases = phases_of(CaptureFile(world.folder / "t.ckpt"))
    assert [phase.name for phase in phases] == ["lock", "checkpoint", "restore", "unlock"]
    assert all(call["stack"] for call in shown(world) if call["call"] == "ioctl")
    assert target.intact()
    assert ".segment" not in target.ask("open('/proc/self/maps').read().split()")


def test_a_tree_is_recorded_until_it_exits(world):
    family = (
        "import subprocess, sys; [p.wait() for p in [subprocess.Popen(sys.argv[1:]) for _ in 'ab']]"
    )
    one_write = "os.write(1, b'%d\\n' % os.getpid()); os.read(0, 1); controls(3)"
    parent = world.popen([*CKPTSCOPE, "run", "--", TARGET[0], "-c", family, *program(one_write)])
    pids = sorted(int(parent.stdout.readline()) for _ in range(2))
    tracer = attached(world, parent.pid, "--tree")
    parent.stdin.close()
    assert tracer.wait(30) == 0
    assert sorted(call["pid"] for call in shown(world, "--name", "*ATTACHED*")) == sorted(pids * 3)


def test_live_prints_while_the_program_runs_and_misses_nothing(world):
    target = traced(world, "--live")
    assert any(CONTROL in line for line in target.popen.stderr)
    world.ckptscope("lock", "--pid", target.pid)
    assert any(" lock " in line and 'message="reply"' in line for line in target.popen.stderr)
    target.send("controls(3000); control(0xdead)")
    rest = target.popen.stderr.read()
    assert rest.count(CONTROL) == 3000 and rest.count("? (unfinished)") == 1
    assert target.popen.wait(30) == 9


def test_the_recording_outlives_the_reader_of_live_lines(world):
    target = traced(world, "--live")
    target.popen.stderr.close()
    target.ask("controls(100)")
    assert target.finish() == 0
    assert len(shown(world, "--name", "*ATTACHED_IDS")) == 101


def functions(call):
    return [(frame["function"] or "?").partition("+")[0] for frame in call["stack"]]


def test_call_sites_in_threads_and_children(world):
    code = (
        "import threading; work = lambda: cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), 64)\n"
        "thread = threading.Thread(target=work); thread.start(); thread.join()\n"
        "if not (pid := os.fork()): work(); os._exit(0)\n"
        "wait(pid)"
    )
    record(world, code, "--stacks")[0].path.rename(world.folder / "t.ckpt")
    first, *others = shown(world, "--name", "NV01_MEMORY_LOCAL_USER", "--disassemble")
    assert functions(first)[:2] == ["rm_alloc", "allocate"]
    assert list(map(functions, others)) == [IN_LIBCUDA] * 2
    frame = first["stack"][1]
    by_binutils = ["addr2line", "-fe", frame["module"], hex(frame["offset"] - 1)]
    assert subprocess.check_output(by_binutils, text=True).startswith("allocate")
    assert frame["build_id"] in subprocess.check_output(
        ["readelf", "-n", frame["module"]], text=True
    )
    text = world.ckptscope("show", world.folder / "t.ckpt", "--disassemble").stdout
    marked = [line.split()[2] for line in text.splitlines() if line.split()[0] == ">"]
    assert marked and set(marked) <= {"call", "bl", "blr"}


def test_a_stripped_module_is_named_by_unwind_tables_and_a_changed_one_not_at_all(
    world, standin_libraries, tmp_path
):
    library = tmp_path / "libcuda.so.1"
    hidden = ["strip", "-o", library, standin_libraries / "libcuda.so.1"]
    subprocess.run(hidden, check=True)
    world.env["LD_LIBRARY_PATH"] = f"{tmp_path}:{standin_libraries}"
    target = traced(world, "--stacks")
    for _ in range(2):
        world.ckptscope("toggle", "--pid", target.pid)
    assert target.finish() == 0
    stacks = [call for call in shown(world, "--phase", "restore") if "stack" in call]
    assert any(name.startswith("sub_") for call in stacks for name in functions(call))

    shutil.copy(standin_libraries / "kernel.so", library)
    unnamed = [call for call in shown(world, "--phase", "restore") if "stack" in call]
    assert [[frame | {"function": None} for frame in call["stack"]] for call in stacks] == [
        call["stack"] for call in unnamed
    ]
    assert "another build" in world.ckptscope("show", world.folder / "t.ckpt").stderr


def test_a_stack_stays_raw_until_its_module_is_at_hand(world, standin_libraries, tmp_path):
    library = shutil.copy(standin_libraries / "libcuda.so.1", tmp_path)
    world.env["LD_LIBRARY_PATH"] = f"{tmp_path}:{standin_libraries}"
    record(world, f"os.remove({library!r})", "--stacks")[0].path.rename(world.folder / "t.ckpt")
    assert functions(shown(world, "--name", "*LOCAL_USER")[0]) == ["?"]
    shutil.copy(standin_libraries / "libcuda.so.1", tmp_path)
    assert functions(shown(world, "--name", "*LOCAL_USER")[0])[:2] == ["rm_alloc", "allocate"]
