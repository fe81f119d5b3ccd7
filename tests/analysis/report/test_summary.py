"""Where the time went, on real and on hand-made captures."""

import shutil

import pytest

from ckptscope import text
from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.report import summary
from ckptscope.analysis.scaling import Sample, Sweep
from ckptscope.errors import UsageError
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.jsonl import import_jsonl
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Record, Tag
from support.standin import DATA

RECORDING = DATA / "stalled.ckpt"
HOSTILE = "<script>alert(1)</script><img src=x>\x1b[2J$\\frac$"


def made_up(path, meta):
    """One checkpoint from 100 to 1100 ns, whose parts are known."""

    def call(kind, start, end, tid=7, **fields):
        return Record(kind, pid=1, tid=tid, start_ns=start, end_ns=end, **fields)

    with writer.create(path, meta) as capture:
        for record in (
            call(Kind.READ, 90, 100, ret=2064, parts={Tag.DATA: bytes([2, 0, 0, 0, 1])}),
            call(Kind.MMAP, 110, 410, flags=Flag.STAGING, length=64, ret=4096),
            call(Kind.COPY, 500, 600, length=32),
            call(Kind.IOCTL, 610, 620, tid=8),
            call(Kind.COPY, 650, 750, length=16),
            call(Kind.IOCTL, 800, 870),
            call(Kind.COPY, 900, 910, length=16),
            call(Kind.WRITE, 1100, 1110, ret=8, parts={Tag.DATA: bytes([0, 0, 0, 0, 2])}),
        ):
            capture.add(record)
    return Comparison(CaptureFile(path))


def test_each_nanosecond_goes_to_one_part(tmp_path):
    (cycle,) = made_up(tmp_path / "c", {}).cycles
    phase = cycle.phases["checkpoint"]
    assert phase.parts_ns == {
        "map": 300,
        "copy": 210,
        "dma_wait": 50,
        "unmap": 0,
        "ioctls": 70,
        "rest": 370,
    }
    assert (phase.ioctl_count, phase.copied_bytes, cycle.complete) == (2, 64, False)


def test_an_imported_capture_shows_its_staging_buffer_and_what_it_lacks(tmp_path):
    import_jsonl(DATA / "8gib.jsonl.xz", tmp_path / "c")
    found = Comparison(CaptureFile(tmp_path / "c"))
    phases = found.modes["stock"].typical.phases
    assert phases["checkpoint"].staging_bytes == 9147141264
    assert round(phases["checkpoint"].parts_ns["map"] / 1e6, 1) == 3509.5
    assert round(phases["restore"].parts_ns["unmap"] / 1e6, 1) == 549.4
    assert "no record of the copies" in summary.remarks(found)[-1]


def test_the_fit_finds_a_known_line():
    def sample(gib):
        ns = round((0.1 + gib / 40) * 1e9)
        return Sample(gib << 30, 4, "fast", 1.0, 0, True, gib << 30, 0, ns, 2 * ns, {})

    out, back = Sweep({}, [sample(gib) for gib in (1, 4, 48)]).fits()
    assert (out.fixed_s, out.bytes_per_s / text.GIB) == pytest.approx((0.1, 40))
    assert (back.fixed_s, back.bytes_per_s / text.GIB) == pytest.approx((0.2, 20))


@pytest.mark.parametrize(
    ("spelled", "size"),
    [("8GiB", 8 << 30), (" 1.5 gib", 3 << 29), ("512M", 512 << 20), ("2GB", 2 * 10**9), ("7", 7)],
)
def test_sizes_as_people_type_them(spelled, size):
    assert text.parse_size(spelled) == size


@pytest.mark.parametrize("spelled", ["", "GiB", "-1G", "0", "1,5G", "nan", "inf", "1e30", "8GiBs"])
def test_what_is_no_size_is_refused(spelled):
    with pytest.raises(UsageError):
        text.parse_size(spelled)


def test_the_report_never_overwrites_its_capture(world, tmp_path):
    capture = shutil.copy(RECORDING, tmp_path)
    assert "also the input" in world.ckptscope("report", capture, "-o", capture, status=1).stderr


def test_text_from_a_capture_stays_text_in_the_terminal(world, tmp_path):
    made_up(
        tmp_path / "c", {"command": [HOSTILE], "gpu": HOSTILE, "clean": False, "ended": HOSTILE}
    )
    done = world.ckptscope("report", tmp_path / "c")
    assert "\x1b" not in done.stdout + done.stderr and "\\x1b[2J" in done.stdout


def test_clearing_the_kept_buffer_is_not_passed_off_as_a_cost_of_the_fast_mode():
    _, times, reason = summary.remarks(Comparison(CaptureFile(RECORDING)))
    assert "150.4 ms (fast), 12.5 ms (fast, kept buffer)" in times
    assert reason.startswith("Here the fast cycle clears its buffer for the next to reuse.")
