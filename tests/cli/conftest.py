"""The two real captures, and a way to run a command on them in this process."""

import json

import pytest

from ckptscope.cli._main import main
from ckptscope.tracer.capture.jsonl import import_jsonl
from support.standin import DATA


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """A folder with the captures `small` and `8gib`."""
    folder = tmp_path_factory.mktemp("real")
    for name in ("small", "8gib"):
        import_jsonl(DATA / f"{name}.jsonl.xz", folder / name)
    return folder


@pytest.fixture
def run(capsys):
    """Gives stdout, parsed if it is JSON; `run.errors` is then stderr."""

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        output, run.errors = capsys.readouterr()
        return json.loads(output) if "--json" in arguments else output

    return run
