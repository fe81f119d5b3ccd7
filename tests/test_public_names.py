"""The Python API is whole, documented, and says so in its manual."""

import inspect
import pickle
import re

import pytest

import ckptscope
from support.standin import MIB, ROOT

MANUAL = (ROOT / "docs" / "python.md").read_text() + (ROOT / "docs" / "captures.md").read_text()


@pytest.mark.parametrize("name", ckptscope.__all__)
def test_a_name_is_in_the_manual_and_has_docstrings(name):
    value = getattr(ckptscope, name)
    assert re.search(rf"[`.]{name}\b", MANUAL)
    members = vars(value).items() if isinstance(value, type) else ()
    methods = [each for key, each in members if inspect.isfunction(each) and key[0] != "_"]
    for each in (value, *methods):
        assert re.match(r"[A-Z`].*\.$", (each.__doc__ or "").split("\n\n")[0].strip(), re.S), each


def test_the_lists_of_names_agree():
    assert sorted(ckptscope.__all__) == sorted(ckptscope._HOMES) == dir(ckptscope)


def test_boost_prepare_and_status_give_typed_results(world):
    target = world.start("run", mib=8)
    process = ckptscope.Process(target.pid)
    assert process.boost(threads=2).why_not == "there has been no checkpoint yet"
    prepared = process.prepare("16MiB")
    assert prepared.buffer_bytes == process.status().kept_bytes == 16 * MIB and prepared.seconds > 0
    assert process.prepare(release=True).released_bytes == 16 * MIB
    process.toggle()
    status = process.status()
    assert status.state is ckptscope.State.CHECKPOINTED
    assert status.phases["checkpoint"].accelerated_bytes == status.accelerated_bytes > 8 * MIB
    assert pickle.loads(pickle.dumps((status, prepared))) == (status, prepared)
    with pytest.raises(ckptscope.Refused) as caught:
        process.prepare("16MiB")
    assert caught.value.code == "wrong_state" and "--" not in str(caught.value)
