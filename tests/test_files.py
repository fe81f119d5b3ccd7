"""Outputs appear whole or not at all, and replace only their own kind."""

import os
import subprocess
import sys

import pytest

from ckptscope import files
from ckptscope.errors import Error
from ckptscope.image import saved
from ckptscope.tracer.capture import frames

WRITER = """
import sys, pathlib
from ckptscope.files import replacing
with replacing(pathlib.Path(sys.argv[1])) as file:
    file.write(b"new\\n"); file.flush()
    print(file=sys.stderr, flush=True); sys.stdin.read()
"""


def test_the_kinds_know_the_formats():
    assert (files.CAPTURE.starts, files.IMAGE.starts) == ((frames.MAGIC,), (saved.MAGIC,))


@pytest.mark.parametrize(
    ("name", "content", "kind", "problem"),
    [
        ("a.ckpt", frames.MAGIC, files.PAGE, "it is a capture, not a web page"),
        ("a.html", frames.MAGIC, files.PAGE, "it is a capture, not a web page"),
        ("s.py", b"print(1)", files.CAPTURE, "is not a capture"),
        ("a.csv", b"PAR1", files.CSV, "it is a Parquet file"),
        ("no-suffix", frames.MAGIC, files.CAPTURE, None),
        ("damaged.ckpt", b"earlier", files.CAPTURE, None),
        ("made-by-mktemp", b"", files.CAPTURE, None),
    ],
)
def test_only_the_same_kind_is_replaced(tmp_path, name, content, kind, problem):
    (path := tmp_path / name).write_bytes(content)

    def write():
        with files.replacing(path, kind) as file:
            file.write(b"new")

    if problem:
        with pytest.raises(Error, match=problem):
            write()
    else:
        write()
    assert path.read_bytes() == (content if problem else b"new")
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "/proc/self/fd/1"])
def test_a_log_behind_stdout_is_added_to(tmp_path, name):
    (log := tmp_path / "log").write_text("old\n")
    with log.open("a") as appending:
        subprocess.run(
            [sys.executable, "-c", WRITER, name], stdout=appending, input=b"", check=True
        )
    assert log.read_text() == "old\nnew\n"


def test_a_killed_writer_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "out").write_text("old")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, path], **pipes) as writer:
        assert writer.stderr.readline() == b"\n"
        writer.kill()
    assert (os.listdir(tmp_path), path.read_text()) == (["out"], "old")


def test_a_file_system_without_unnamed_files(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "O_TMPFILE", 0)  # opening a folder for writing then fails
    with files.replacing(tmp_path / "out") as file:
        file.write(b"new")
    with pytest.raises(KeyError), files.replacing(tmp_path / "out"):
        raise KeyError
    assert (os.listdir(tmp_path), (tmp_path / "out").read_text()) == (["out"], "new")
