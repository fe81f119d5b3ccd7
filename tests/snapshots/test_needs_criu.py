import pytest

from support import snapshots


@pytest.mark.parametrize("in_ci", ["true", ""])
def test_a_criu_that_cannot_run_is_a_reason_to_skip_except_in_ci(monkeypatch, in_ci):
    monkeypatch.setenv("CKPTSCOPE_CRIU", "false")
    monkeypatch.setenv("CI", in_ci)
    assert bool(snapshots._why_no_criu.__wrapped__()) != bool(in_ci)
