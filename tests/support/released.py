"""Release 0.2.0, built from the project's history.

A snapshot holds its machine's libraries and kernel state, so none can be kept as test data.
"""

import subprocess
import sys

import pytest

from support.standin import ROOT

COMMIT = "05b5d55"
_FLAGS = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE"]


def build(folder):
    """Return the command of that release."""
    try:
        git = ["git", "-C", ROOT, "archive", COMMIT]
        archive = subprocess.run(git, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs git, and a clone whose history reaches back to release 0.2.0")
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    shims, shim = folder / "shims", folder / "src" / "ckptscope" / "libckptscope.so"
    sources = [*shims.glob("*/*.c"), "-Wl,-z,now,-z,nodelete", "-l:libdl.so.2"]
    subprocess.run(["cc", *_FLAGS, "-I.", "-o", shim, *sources], check=True, cwd=shims)
    path = ":".join([str(folder / "src"), *(p for p in sys.path if p.endswith("site-packages"))])
    # -S keeps today's installation out of sight.
    return ["env", f"PYTHONPATH={path}", sys.executable, "-S", "-P", "-m", "ckptscope"]
