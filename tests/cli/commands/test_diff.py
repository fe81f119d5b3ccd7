import random
import struct

import ckptscope
from ckptscope.analysis.diff.order import edits
from ckptscope.checkpoint.driver.protocol import Action, Op
from ckptscope.tracer.capture.records import Kind, Record
from support.records import (
    asked,
    capture_of,
    freed,
    made,
    rank_cycle,
    replied,
    rewritten,
    timed_capture,
)
from support.standin import DATA


def restore(*records):
    return [asked(Op.ACTION, Action.RESTORE), *records, replied(0, 1)]


def mapped(length, address=4096):
    return Record(Kind.MMAP, length=length, ret=address)


def test_each_allocation_adds_one_ioctl_to_checkpoint_and_three_to_restore(real, run):
    found = run("diff", real / "small", real / "8gib", "--json")
    phases = {phase["phase"]: phase for phase in found["phases"]}
    assert list(phases) == ["lock", "checkpoint", "restore", "unlock", "running"]
    assert [name for name, phase in phases.items() if phase["same"]] == ["lock", "unlock"]
    assert [(edit["a"], edit["b"]) for edit in phases["checkpoint"]["order"]] == [
        ([], ["UVM_FREE"] * 7)
    ]
    assert phases["restore"]["b"]["count"] - phases["restore"]["a"]["count"] == 3 * 7
    assert not found["same"] and not found["warnings"]
    assert "UVM_FREE x7" in run("diff", real / "small", real / "8gib")
    assert run("diff", real / "small", real / "small", "--json")["same"]


def test_handles_and_addresses_do_not_count_but_order_sizes_and_failures_do(tmp_path, run):
    def same(*records):
        capture_of(tmp_path / "b", restore(*records))
        return run("diff", tmp_path / "a", tmp_path / "b", "--json")["same"]

    capture_of(tmp_path / "a", restore(made(1, 1, 2, 0x80), mapped(1), mapped(3)))
    assert same(made(7, 7, 8, 0x80, pid=0, tid=9), mapped(1, 8192), mapped(3))
    assert not same(mapped(1), made(1, 1, 2, 0x80), mapped(3))
    assert not same(made(1, 1, 2, 0x80), mapped(2), mapped(2))
    assert not same(made(1, 1, 2, 0x80, status=0x51), mapped(1), mapped(3))


def test_other_gpus_and_extra_phases_are_pointed_out(tmp_path, run):
    capture_of(tmp_path / "a", restore(freed(1, 1, 1)), gpu="H100")
    capture_of(tmp_path / "b", restore(freed(1, 1, 1)) + restore(), gpu="H200\x1b[2J")
    assert "restore:2: only in B" in run("diff", tmp_path / "a", tmp_path / "b")
    assert "The GPUs differ (H100 and H200\\x1b[2J)" in run.errors


def test_the_edits_turn_one_order_into_the_other():
    pick = random.Random(1)
    for length in [*range(40), 900, 5000]:
        a, b = (pick.choices("abcd", k=pick.randint(length // 2, length)) for _ in range(2))
        result = list(a)
        for edit in reversed(edits(a, b)):
            assert edit.a != edit.b
            result[edit.a_index : edit.a_index + len(edit.a)] = edit.b
        assert result == b


def test_a_map_that_lost_map_populate_shows_the_field(real, run, tmp_path):
    def unpopulated(record):
        record.map_flags &= ~0x8000 if record.map_flags == 0x8022 else -1
        return record

    other = rewritten(real / "small", tmp_path / "b", unpopulated)
    found = ckptscope.diff(real / "small", other)
    (phase,) = [phase for phase in found.phases if not phase.same]
    (field,) = phase.fields
    assert (phase.phase, field.name, field.field) == ("checkpoint", "mmap", "args.flags")
    change = "MAP_PRIVATE|MAP_ANONYMOUS|MAP_POPULATE -> MAP_PRIVATE|MAP_ANONYMOUS"
    assert f"mmap args.flags: {change}\n" in run("diff", real / "small", other)


def test_fields_of_parameters_count_even_after_a_change_of_order(tmp_path, run):
    def subdevice(number):
        return made(1, 2, 3, 0x2080, struct.pack("<I", number))

    capture_of(tmp_path / "a", restore(subdevice(0), subdevice(0), subdevice(5)))
    capture_of(tmp_path / "b", restore(mapped(1), subdevice(1), subdevice(1), subdevice(5)))
    (phase,) = run("diff", tmp_path / "a", tmp_path / "b", "--phase", "restore", "--json")["phases"]
    changed = {"name": "NV20_SUBDEVICE_0", "field": "params.subDeviceId", "a": "0", "b": "1"}
    assert phase["fields"] == [{**changed, "count": 2, "a_index": 0}]


def test_two_real_cycles_differ_only_in_time(run):
    path = DATA / "stalled.ckpt"
    found = run("diff", path, "--cycle", "3,6", "--json")
    assert found["same"] and found == run("diff", path, "--cycle", 3, "--against", 6, "--json")
    slow = found["phases"][2]
    assert (slow["a"]["cycle"], slow["b"]["cycle"], slow["names"][0]["name"]) == (3, 6, "copy")
    assert round(slow["b"]["duration_ns"] / 1e6) == 543
    by_mode = ckptscope.diff(ckptscope.open(path), mode=("fast", "kept"), phase="lock")
    assert [(p.a.cycle, p.b.cycle) for p in by_mode.phases] == [(2, 3), (5, 6), (8, 9)]
    run("diff", path, "--cycle", 3, status=2)
    assert "two cycles" in run.errors


def test_a_notice_is_given_once_and_a_missing_result_in_words(run, tmp_path):
    whole = rank_cycle(1, 1, 1)
    a = timed_capture(tmp_path / "a", whole, driver="580.1")
    b = timed_capture(tmp_path / "b", whole[:-1], driver="580.1")
    assert "result 0 -> no reply" in run("diff", a, b)
    assert run.errors.count("no table for driver 580.1") == 1
