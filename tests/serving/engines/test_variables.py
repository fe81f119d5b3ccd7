import sys

import pytest

from ckptscope.checkpoint.host import procfs
from support.gateway import SERVER

NAME = "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"


@pytest.mark.parametrize(("given", "expected"), [({}, "0"), ({NAME: "1"}, "1")])
def test_sglangs_health_check_makes_no_token_unless_asked(serve, tmp_path, given, expected):
    (script := tmp_path / "sglang").write_text(
        "import os, sys; os.execv(sys.argv[1], sys.argv[1:-2])"
    )
    gateway = serve({"a": {"cmd": [sys.executable, str(script), *SERVER], "env": given}})
    gateway.ask("/upstream/a/")
    assert procfs.variable(gateway.row("a")["pid"], NAME) == expected
