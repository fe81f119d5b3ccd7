"""The guides' commands on the real driver, with the real example server."""

import os
from importlib.util import find_spec

import pytest

from support import guides
from support.snapshots import needs_criu
from support.standin import ROOT

SERVER = ROOT / "examples" / "serve.py"

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.timeout(400),
    pytest.mark.skipif(not find_spec("transformers"), reason="needs torch and transformers"),
]


def test_the_readme_after_its_setup(gpu, tmp_path):
    guides.check_same_answer(guides.follow(gpu, "README.md", tmp_path, SERVER, 360, skip=1))
    assert "stock" in (tmp_path / "report.html").read_text()


def test_the_swap_guide(gpu, tmp_path):
    guides.check_swap_guide(guides.follow(gpu, guides.SWAPPING, tmp_path, SERVER, 360))


@needs_criu
def test_the_criu_guide(gpu, disk):
    gpu.env |= {"XDG_STATE_HOME": str(disk), "CKPTSCOPE_CRIU": os.getenv("CKPTSCOPE_CRIU", "")}
    first, *others = guides.tokens(guides.follow(gpu, "docs/guides/criu.md", disk, SERVER, 360))
    assert others == [first, first]
