"""The capture file, and the segments that it is made from."""

import os
import struct
from contextlib import closing

import numpy as np
import pytest

import ckptscope
from ckptscope.tracer import segments
from ckptscope.tracer.capture import frames
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import ROW, CaptureError, Flag, Kind, Tag
from ckptscope.tracer.live import Follower
from support.records import capture_of, freed
from support.standin import DATA


def test_a_capture_of_format_1_opens_for_ever():
    """A cycle of the stand-in, recorded with --stacks and scrubbed. Never make this file again."""
    capture = ckptscope.open(DATA / "format-1.ckpt")
    assert (capture.meta["driver"], capture.meta["clean"]) == ("580.142", True)
    assert capture.phases["name"].tolist() == ["lock", "checkpoint", "restore", "unlock"]
    assert capture.calls["call"].value_counts().to_dict() == {
        "read": 36,
        "write": 27,
        "ioctl": 22,
        "copy": 10,
        "mmap": 5,
        "munmap": 1,
    }
    first = capture.calls.iloc[0]
    assert (first["name"], first["status"]) == ("NV01_ROOT_CLIENT", "NV_OK")
    assert (first["args"]["hRoot"], first["params"]) == (0xC1D00001, {"value": 0x5EED})
    assert len(next(CaptureFile(DATA / "format-1.ckpt").records()).parts[Tag.CALLERS]) == 24


def test_a_capture_cut_anywhere_opens_and_says_so(tmp_path):
    whole = capture_of(tmp_path / "whole", [freed(1, 1, n) for n in range(400)])
    data, handles = whole.path.read_bytes(), []
    for length in range(12, len(data), 97):
        (tmp_path / "cut").write_bytes(data[:length])
        cut = CaptureFile(tmp_path / "cut")
        handles = cut.rows()["head"][:, 2].tolist()
        assert handles == list(range(len(handles))) and len(list(cut.records())) == len(handles)
        assert "cut short" in cut.warnings[0]
    assert len(handles) >= 300


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a ckptscope capture"),
        (b'{"call": "header"}\n', "ckptscope import"),
        (frames.MAGIC + struct.pack("<I", 3), "Upgrade ckptscope"),
        (None, "no such file"),
    ],
)
def test_a_file_that_is_no_capture(tmp_path, content, message):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(ckptscope.Error, match=message):
        ckptscope.open(tmp_path / "file")


def test_a_pipe_is_refused_without_waiting_for_a_writer(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(CaptureError, match="not a regular file"):
        CaptureFile(tmp_path / "pipe")


@pytest.fixture
def growing(tmp_path):
    """A segment's rows, mapped from its file: unfinished, whole, half written and whole."""
    path = tmp_path / "1-1.segment"
    path.write_bytes(segments.HEADER.pack(segments.MAGIC, 1, 1, 0, 0, 0) + bytes(4096))
    rows = np.memmap(path, ROW, "r+", segments.HEADER.size, (4,))
    rows["size"], rows["start_ns"] = ROW.itemsize, [1, 2, 3, 4]
    rows["kind"], rows["flags"][0] = [Kind.IOCTL, Kind.IOCTL, 0, Kind.IOCTL], Flag.UNFINISHED
    return rows


def starts(records):
    return records and [record.start_ns for record in records]


def test_live_reading_waits_for_rows_that_are_being_written(growing, tmp_path):
    with closing(Follower()) as follower:
        assert starts(follower.poll([tmp_path])) == [2]
        assert follower.poll([tmp_path]) is None
        growing["kind"][2], growing["flags"][0] = Kind.IOCTL, 0
        assert starts(follower.poll([tmp_path])) == [1, 3, 4]


def test_a_row_that_stays_half_written_is_a_drop(growing, tmp_path):
    with closing(Follower()) as follower:
        assert starts(follower.poll([tmp_path], ended=True)) == [1, 2, 4]
    assert segments.merge([tmp_path], tmp_path / "c", {}) == 3
    assert CaptureFile(tmp_path / "c").meta["dropped"] == 1
