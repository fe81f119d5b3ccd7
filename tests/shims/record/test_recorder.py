"""The recorder, inside a program that uses the stand-in driver."""

import errno
import signal
import struct
from collections import Counter

import pytest

from ckptscope.analysis.calls import calls
from ckptscope.tracer.capture.records import Flag, Kind, Tag
from support.recorded import after_mark, program, record
from support.standin import compile_c

ATTACHED_IDS, CLASSLIST, SUBDEVICE, UVM_FREE, MARGIN = 0x201, 0x800201, 0x2080, 34, 256
AT_START = 4  # the calls of cuInit


def controls(capture):
    rows = capture.rows()
    return rows[(rows["kind"] == Kind.IOCTL) & (rows["head"][:, 2] == ATTACHED_IDS)]


def test_bytes_before_and_after(world):
    (call,) = after_mark(world, "control(0x201, at(b'\\7' * 128), 128)")
    parts = call.record.parts
    assert parts[Tag.PARAMS_IN] == b"\7" * 128
    assert parts[Tag.PARAMS_OUT] == struct.pack("<I", 0x100) + b"\7" * 124
    assert call.changed() == {"params.gpuIds[0]": 0x07070707}
    assert (call.marks, call.record.path) == ([], str(world.folder / "nvidiactl"))
    assert call.record.start_ns < call.record.end_ns


def test_assumed_lengths_get_a_margin_that_stops_at_the_page(world):
    roomy, edge, stated, unknown, uvm = after_mark(
        world,
        f"alloc({SUBDEVICE}, at(b'abcd' + b'm' * 999)); alloc({SUBDEVICE}, at_edge(b'abcdmm'))\n"
        f"alloc({SUBDEVICE}, at(b'abcdmm'), 4); alloc(0xfeed, at(b'u' * 999))\n"
        f"ioctl({UVM_FREE}, at(struct.pack('QQ', 5, 6)), uvm=True)",
    )
    assert roomy.record.parts[Tag.PARAMS_OUT] == b"abcd" + b"m" * MARGIN
    assert edge.record.parts[Tag.PARAMS_OUT] == b"abcdmm"
    assert roomy.marks == edge.marks == unknown.marks == ["assumed_params"]
    assert roomy.params.value == edge.params.value == stated.params.value
    assert (stated.record.parts[Tag.PARAMS_OUT], stated.marks) == (b"abcd", [])
    assert unknown.record.parts[Tag.PARAMS_IN] == b"u" * MARGIN
    assert (uvm.name, uvm.marks, uvm.args.value["base"]) == ("UVM_FREE", ["assumed_arg"], 5)


def test_pointed_data_wrapped_requests_and_the_largest_struct(world):
    pointed, wrapped, large = after_mark(
        world,
        f"control({CLASSLIST}, at(struct.pack('IP', 2, at(struct.pack('3I', 7, 8, 9)))), 16)\n"
        "escape(211, struct.pack('IIP', 0x29, 16, at(struct.pack('4I', 1, 2, 3, 0))))\n"
        "control(0x8001, at(b'x' * 694280), 694280)",
    )
    assert pointed.pointed["classList"].value == [7, 8]
    assert (wrapped.name, wrapped.args.value["hObjectOld"]) == ("NV_ESC_RM_FREE", 3)
    assert large.record.parts[Tag.PARAMS_OUT] == b"x" * 694280


@pytest.mark.parametrize("options", [[], ["--stacks"]])
def test_bad_pointers_are_marked_and_never_followed(world, options):
    found = after_mark(
        world,
        f"assert escape(0x2a, bytes(32), 8) == escape(0x2a, bytes(32), 0) == -{errno.EFAULT}\n"
        "for bad in 16, 1 << 63, (1 << 64) - 8, at_edge(b'abc'):\n"
        f"    assert control(0x202, bad, 64) == alloc({SUBDEVICE}, bad) == 0\n"
        f"    control({CLASSLIST}, at(struct.pack('IP', 2, bad)), 16)\n"
        "    escape(211, struct.pack('IIP', 0x29, 16, bad))\n"
        f"control(0x202, at(b'x'), 0xffffffff); ioctl({UVM_FREE}, at_edge(b'abc'), uvm=True)",
        *options,
    )
    assert [call.marks for call in found] == [["unreadable"]] * 20
    for call in found[:2]:
        assert (call.name, call.record.errno) == ("NV_ESC_RM_CONTROL", errno.EFAULT)


@pytest.mark.parametrize("options", [[], ["--stacks"]])
def test_errno_is_the_calls_own(world, options):
    code = f"assert control(0x202, 16, 64) == 0 and ioctl(0x7777, 0) == -{errno.ENOTTY}"
    good, bad = after_mark(world, code, *options)
    assert (good.record.ret, good.record.errno) == (0, 0)
    assert (bad.record.ret, bad.record.errno) == (-1, errno.ENOTTY)


def test_a_coroutines_stack_may_end_at_a_page_without_access(world, tmp_path):
    (tmp_path / "switch.c").write_text(
        "#include <ucontext.h>\n"
        "void run_on(char *stack, long size, void (*function)(long), long count) {\n"
        "  ucontext_t here, there; getcontext(&there); there.uc_link = &here;\n"
        "  there.uc_stack.ss_sp = stack; there.uc_stack.ss_size = size;\n"
        "  makecontext(&there, (void (*)(void))function, 1, count); swapcontext(&here, &there); }"
    )
    switch = compile_c(tmp_path / "switch.so", "-shared", "-fPIC", tmp_path / "switch.c")
    found = after_mark(
        world,
        "size = 1 << 16; stack = at(bytes(size))\n"
        "assert libc.mprotect(ctypes.c_void_p(stack + size), 1, 0) == 0\n"
        f"run_on = ctypes.CDLL({str(switch)!r}).run_on\n"
        "run_on(ctypes.c_void_p(stack), size, cuda.standin_controls, 2)",
        "--stacks",
    )
    assert [call.params.value["gpuIds"][0] for call in found] == [0x100] * 2
    assert all(call.record.parts[Tag.CALLERS] for call in found)


def test_a_descriptor_that_is_reused_gets_its_new_path(world):
    rm, uvm, rm_again = after_mark(
        world,
        "names = {os.path.realpath(f'/proc/self/fd/{n}').split('/')[-1]: n for n in range(32)}\n"
        "number, saved = names['nvidiactl'], os.dup(names['nvidiactl'])\n"
        "escape(41, bytes(16)); os.dup2(names['nvidia-uvm'], number); ioctl(34, at(bytes(24)))\n"
        "os.dup2(saved, number); escape(41, bytes(16))",
    )
    assert rm.record.fd == uvm.record.fd
    assert (rm.name, uvm.name, rm_again.name) == ("NV_ESC_RM_FREE", "UVM_FREE", "NV_ESC_RM_FREE")


def test_threads_lose_nothing(world):
    capture, _ = record(
        world,
        "from threading import Barrier, Thread\n"
        "gate = Barrier(4); work = lambda: (gate.wait(), controls(10000), gate.wait())\n"
        "for _ in range(4): Thread(target=work).start()",
    )
    assert sorted(Counter(controls(capture)["tid"].tolist()).values()) == [1] + [10000] * 4
    starts = capture.rows()["start_ns"]
    assert (starts[1:] >= starts[:-1]).all() and capture.warnings == []
    answers = {r.parts[Tag.PARAMS_OUT] for r in capture.records() if r.head()[2] == ATTACHED_IDS}
    assert answers == {struct.pack("<I", 0x100) + bytes(124)}


def test_children_by_fork_and_by_exec(world):
    capture, _ = record(
        world,
        "if not (pid := os.fork()): controls(20); os._exit(0)\n"
        f"wait(pid); wait(os.posix_spawn(sys.executable, {program('controls(30)')}, os.environ))\n"
        "controls(10)",
    )
    processes = {process["pid"]: process for process in capture.meta["processes"]}
    counts = {count: pid for pid, count in Counter(controls(capture)["pid"].tolist()).items()}
    assert counts.keys() == {11, 20, 31}
    assert processes[counts[31]]["command"] == program("controls(30)")
    forked = capture.rows()[capture.rows()["pid"] == counts[20]]
    assert set(forked["tid"].tolist()) == {counts[20]}
    assert {capture.paths[path] for path in forked["path"]} == {str(world.folder / "nvidiactl")}


def test_a_process_killed_inside_an_ioctl(world):
    # The stand-in's kernel writes through this pointer.
    capture, _ = record(world, "control(0x201, 16, 128)", status=-signal.SIGSEGV)
    *_, last = calls(capture)
    assert last.name == "NV0000_CTRL_CMD_GPU_GET_ATTACHED_IDS"
    assert last.record.flags & Flag.UNFINISHED and last.status is None
    assert Tag.ARG_OUT not in last.record.parts
    assert "killed by signal 11" in capture.warnings[0]


LIMIT = (
    "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    "resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 19, 3 << 19))"
)


@pytest.mark.parametrize("trouble", [LIMIT, "fill_disk()"], ids=["size limit", "full disk"])
def test_no_room_gives_counted_drops_and_no_signal(world, trouble):
    capture, done = record(world, f"{trouble}\ncontrols(20000); assert control(0x202) == 0")
    dropped = capture.meta["dropped"]
    assert dropped > 10000 and len(capture.rows()) + dropped == AT_START + 20001
    assert f"{dropped} calls were dropped" in done.stderr


def test_no_room_for_a_segment_at_all(world):
    code = "if not (pid := os.fork()): fill_disk(); controls(5); os._exit(0)\nwait(pid)"
    capture, _ = record(world, code)
    assert len(capture.rows()) == AT_START and "no disk space" in capture.warnings[0]


def test_a_library_found_by_origin_still_loads(world, tmp_path):
    (tmp_path / "private").mkdir()
    (tmp_path / "inner.c").write_text("int answer = 42;")
    (tmp_path / "outer.c").write_text(
        "#include <dlfcn.h>\n"
        'int load(void) { void *l = dlopen("libinner.so", RTLD_NOW);\n'
        '  return l ? *(int *)dlsym(l, "answer") : 0; }'
    )
    shared = ["-shared", "-fPIC"]
    compile_c(tmp_path / "private/libinner.so", *shared, tmp_path / "inner.c")
    runpath = "-Wl,--enable-new-dtags,-rpath,$ORIGIN/private"
    outer = compile_c(tmp_path / "outer.so", *shared, tmp_path / "outer.c", runpath, "-ldl")
    assert record(world, f"print(ctypes.CDLL({str(outer)!r}).load())")[1].stdout == "42\n"
