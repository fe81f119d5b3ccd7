"""The guides' commands, against the stand-in driver. tests/gpu has the same on the real one."""

import os
import re
import shutil

import pytest

from support import guides
from support.standin import ROOT

SERVER = ROOT / "tests" / "support" / "serve.py"

pytestmark = pytest.mark.skipif(not (shutil.which("curl") or os.getenv("CI")), reason="needs curl")


def test_the_swap_guide(world, tmp_path):
    guides.check_swap_guide(guides.follow(world, guides.SWAPPING, tmp_path, SERVER))


def test_the_readmes_server(world, tmp_path):
    guides.check_same_answer(guides.follow(world, "README.md", tmp_path, SERVER, skip=2))


def test_the_container_guides_manifest_is_valid():
    if not os.getenv("CI"):
        pytest.importorskip("kubernetes_validate")
    import kubernetes_validate
    import yaml

    guide = (ROOT / "docs/guides/container.md").read_text()
    pod = yaml.safe_load(re.search(r"^```yaml\n(.*?)^```", guide, re.M | re.S)[1])
    kubernetes_validate.validate(pod, "1.30", strict=True)
    assert f"docker build -t {pod['spec']['initContainers'][0]['image']} " in guide
