import pytest

from ckptscope.analysis.calls import calls, phases_of
from ckptscope.checkpoint.driver.protocol import Action, Op
from ckptscope.decoders.phases import LivePhases
from support.records import asked, capture_of, freed, replied


@pytest.mark.parametrize(
    ("question", "reply", "name"),
    [
        ((Op.ACTION, Action.LOCK), (600, 0), "lock"),
        ((Op.TOGGLE,), (0, 2), "checkpoint"),
        ((Op.TOGGLE,), (0, 0), "restore"),
        ((Op.TOGGLE,), (2, 2), "toggle"),
        ((Op.ACTION, 9), (1, 0), "action-9"),
        ((77,), (0, 0), "command-77"),
    ],
)
def test_a_phase_is_named_by_its_command_and_a_toggle_by_its_reply(tmp_path, question, reply, name):
    records = [asked(*question), freed(1, 1, 1), replied(*reply), freed(1, 1, 1)]
    capture = capture_of(tmp_path / "c", records)
    (phase,) = phases_of(capture)
    assert (phase.name, phase.result, phase.start_ns, phase.end_ns) == (name, reply[0], 3000, 6000)
    assert [call.phase for call in calls(capture)] == ["running", name, name, "running"]


def test_queries_are_no_phases(tmp_path):
    records = [asked(Op.HANDSHAKE), replied(0, 0), asked(Op.GET_STATE), replied(0, 2)]
    assert phases_of(capture_of(tmp_path / "c", records)) == []


def test_a_phase_without_a_reply_lasts_to_its_own_process_last_call(tmp_path):
    records = [asked(Op.ACTION, Action.RESTORE, pid=1), freed(1, 1, 1, pid=1), replied(0, 0, pid=2)]
    capture = capture_of(tmp_path / "c", records)
    (phase,) = phases_of(capture)
    assert (phase.name, phase.result, phase.end_ns) == ("restore", None, 5000)
    assert [call.phase for call in calls(capture)] == ["running", "restore", "running"]


def test_live_phases_agree_with_those_found_afterwards(tmp_path):
    records = [asked(Op.ACTION, Action.CHECKPOINT, tid=5), replied(0, 0, tid=6)]
    records += [freed(1, 1, 1, pid=2), freed(1, 1, 1), replied(0, 2, tid=5), freed(1, 1, 1)]
    afterwards = [call.phase for call in calls(capture_of(tmp_path / "c", records))]
    assert afterwards.count("checkpoint") == 3
    assert list(map(LivePhases().of, records)) == afterwards
