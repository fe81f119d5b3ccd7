"""What run, status, prepare, trace, cycle and sweep do with the direct path."""

import json

from ckptscope.checkpoint.shim import channel
from ckptscope.tracer.capture.reader import CaptureFile
from support.direct import Program
from support.standin import MIB, TARGET


def as_json(world, *arguments):
    return json.loads(world.ckptscope(*arguments, "--json").stdout)


FOR_RDMA = "cuMemGetHandleForAddressRange"


def test_status_says_what_was_moved_skipped_and_packed(world):
    program = Program(world, keep=1)
    for kind in ("random", "bf16", "zeros"):
        address = program(f"allocate(4, '{kind}')")
    program.cycle()
    program(f"fill({address}, 'bf16')")
    world.faults(f"fail-call-{FOR_RDMA};")
    program.ask(f"cuda.{FOR_RDMA}(byref(u64()), u64({address}), u64(4 * MIB), 1, u64(0))")
    program.do("lock", "park")
    found = as_json(world, "status", "--pid", program.pid)
    direct, out = found["direct"], found["direct"]["phases"]["checkpoint"]
    assert (found["state"], direct["parked"], direct["away_bytes"]) == ("parked", True, 12 * MIB)
    assert (out["unchanged_bytes"], out["packed_bytes"]) == (8 * MIB, 4 * MIB)
    assert 2 * MIB < out["moved_bytes"] < 3 * MIB and FOR_RDMA in direct["refused_call"]
    assert (found["accelerated_bytes"], found["why_not"]) == (12 * MIB, None)
    shown = world.ckptscope("status", "--pid", program.pid).stdout
    assert "8.0 MiB unchanged, 4.0 MiB packed" in shown and "keeps its context" in shown
    assert FOR_RDMA in shown


def test_status_counts_nothing_of_an_earlier_cycle(world):
    program = Program(world)
    program("allocate(8)")
    program.cycle()
    program.cycle(park=True)
    found = as_json(world, "status", "--pid", program.pid)
    assert (found["last_phase"], found["accelerated_bytes"]) == ("restore", 8 * MIB)
    program.order(CKPTSCOPE_DIRECT=0)
    program.cycle()
    found = as_json(world, "status", "--pid", program.pid)
    assert found["accelerated_bytes"] == found["phases"]["restore"]["accelerated_bytes"]
    assert list(found["direct"]["phases"]) == ["checkpoint"]


def test_after_prepare_a_checkpoint_moves_only_what_has_changed(world):
    target = world.start("run", "--direct", mib=8)
    world.set("used", f"{target.pid} {13 * MIB}")
    (prepared,) = as_json(world, "prepare", "--pid", target.pid)
    assert prepared["copied_bytes"] == prepared["moved_bytes"] == 8 * MIB
    assert prepared["buffer_bytes"] == (13 - 8 + 16) * MIB
    (released,) = as_json(world, "prepare", "--pid", target.pid, "--release")
    assert released["released_bytes"] == prepared["buffer_bytes"] + 8 * MIB
    world.ckptscope("prepare", "--pid", target.pid)
    target.ask("allocate(2 << 20)")
    world.ckptscope("suspend", "--pid", target.pid)
    assert channel.ask(target.pid).direct.outcomes["checkpoint"].moved_bytes == 2 * MIB
    assert "ckptscope resume" in world.ckptscope("prepare", "-p", target.pid, status=1).stderr
    world.ckptscope("resume", "--pid", target.pid)
    assert target.intact()


def test_a_running_process_cannot_get_the_direct_path(world):
    pid = world.start("run", mib=4).pid
    assert "Start the program" in world.ckptscope("boost", "-p", pid, "--direct", status=2).stderr
    assert "not started with" in world.ckptscope("cycle", "-p", pid, "--direct", status=1).stderr
    assert as_json(world, "status", "--pid", pid)["direct"] is None


def test_compare_has_the_direct_modes_of_a_traced_process_and_leaves_it_so(world, tmp_path):
    target = world.start("trace", "--direct", "-o", tmp_path / "t.ckpt", mib=8)
    found = as_json(world, "cycle", "--pid", target.pid, "--compare", "--repeat", 1)
    assert list(found["modes"]) == ["stock", "fast", "kept", "direct", "direct-kept"]
    shim = channel.ask(target.pid)
    assert shim.fast and shim.direct.enabled and not (shim.keep or shim.direct.host_bytes)
    assert target.intact() and target.finish() == 0
    assert list(as_json(world, "report", tmp_path / "t.ckpt")[0]["modes"]) == list(found["modes"])


def test_a_program_gets_the_direct_path_on_request(world):
    ready = ["--ready-line", "loaded", "--json", "--", "sh", "-c"]
    script = '(echo \'"loaded"\'; sleep 60) | "$@"'
    done = world.ckptscope("cycle", "--direct", *ready, script, "sh", *TARGET, 4)
    assert list(json.loads(done.stdout)["modes"]) == ["direct"]


def test_the_workloads_zeros_and_unchanged_data_are_skipped(world, tmp_path):
    shape = ["--size", "32MiB", "--unchanged", 75, "--compare", "--repeat", 1]
    world.ckptscope("cycle", *shape, "-o", tmp_path / "c.ckpt")
    meta = CaptureFile(tmp_path / "c.ckpt").meta
    first, later = (note["direct"]["checkpoint"] for note in meta["cycles"][3:])
    assert (first["moved_bytes"], later["moved_bytes"]) == (32 * MIB, 8 * MIB)
    assert "75% the same" in meta["about"] and all(note["verified"] for note in meta["cycles"])


def test_a_sweep_times_the_direct_modes_beside_the_others(world):
    modes = ["fast", "direct", "direct-kept", "stock"]
    grid = ["--sizes", "16MiB", "--modes", ",".join(modes), "--repeat", 1, "--zeros", 30]
    samples = as_json(world, "sweep", *grid)["samples"]
    assert [(each["mode"], each["verified"]) for each in samples] == [(m, True) for m in modes]
    assert {each["copied_bytes"] // MIB for each in samples} == {20}
    refused = world.ckptscope("sweep", "--sizes", "1MiB", "--modes", "direct", status=1)
    assert "was not accelerated" in refused.stderr
