from support.standin import DATA


def test_a_drivers_own_version_gets_the_table_that_its_captures_do(run):
    found = run("abi", "diff", "580.178.04", "590.48.01", "--json")
    assert "using the nearest, 580.142" in run.errors
    assert found == run("abi", "diff", "580.142", "590.48.01", "--json") != []
    run("abi", "diff", "580.142", "610.1", status=1)
    assert "abi import" in run.errors


def test_it_can_be_limited_to_what_a_capture_uses(run):
    both = "abi", "diff", "580.142", "590.48.01", "--json"
    every, used = run(*both), run(*both, "--capture", DATA / "stalled.ckpt")
    assert all(change in every for change in used) and len(used) < len(every) / 10
    names = {change["name"] for change in used}
    assert {"UVM_FREE_PARAMS.length", "UVM_UNREGISTER_CHANNEL_PARAMS"} < names
    assert "NV2080_CTRL_NVLINK_LINK_STATUS_INFO" in names  # only inside another struct


def test_a_cut_capture_gives_no_silent_all_clear(run, tmp_path):
    (tmp_path / "c").write_bytes((DATA / "stalled.ckpt").read_bytes()[:20])
    run("abi", "diff", "580.142", "590.48.01", "--capture", tmp_path / "c")
    assert "was cut short" in run.errors
