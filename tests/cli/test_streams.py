"""A stdout that nobody reads, or that is closed, changes neither the work nor the exit status."""

import os
import subprocess

import pytest

from ckptscope.experiments.measure.demo import RECORDING
from support.standin import CKPTSCOPE


@pytest.fixture(params=["", "1"], ids=["buffered", "unbuffered"])
def unread(world, request):
    """Runs a command into a pipe without a reader; gives its status and its stderr."""

    def run(*arguments):
        reader, writer = os.pipe()
        os.close(reader)
        env = {"PYTHONUNBUFFERED": request.param}
        popen = world.popen([*CKPTSCOPE, *arguments], env, stdout=writer, stderr=subprocess.PIPE)
        os.close(writer)
        errors = popen.communicate()[1]
        assert "BrokenPipeError" not in errors
        return popen.returncode, errors

    return run


def test_a_failure_keeps_its_exit_status(world, unread):
    assert unread("doctor", "--pid", os.getpid()) == (1, "")
    world.faults("fail-checkpoint")
    assert unread("suspend", "--pid", world.start(mib=1).pid)[0] == 1
    assert unread("--help") == (0, "")


def test_the_report_is_still_written(unread, tmp_path):
    assert unread("cycle", "--size", "8MiB", "--report", tmp_path / "r.html")[0] == 0
    assert "</html>" in (tmp_path / "r.html").read_text()


def test_a_listing_stops_early(unread):
    """Had it reached its end, it would remark that there are no call sites."""
    status, errors = unread("show", RECORDING, "--disassemble")
    assert status == 0 and "no call sites" not in errors


def test_streams_that_are_closed_from_the_start(world):
    def closed(redirection, *arguments):
        done = world.run(["sh", "-c", f'"$@" {redirection}', "sh", *CKPTSCOPE, *arguments])
        return done.returncode, done.stdout, done.stderr

    pid = world.start(mib=1).pid
    assert closed(">&-", "lock", "--pid", pid) == (0, "", "")
    assert closed("2>&-", "lock", "--pid", pid) == (1, "", "")
