"""Release 0.2.0, from the project's history. Snapshots carry its shim, so that is stored data."""

import subprocess

import pytest

from support.standin import ROOT

COMMIT = "05b5d55"


def unpack(folder, *paths):
    try:
        git = ["git", "-C", ROOT, "archive", COMMIT, *paths]
        archive = subprocess.run(git, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs git, and a clone whose history reaches back to release 0.2.0")
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder


def build_shim(folder):
    shims = unpack(folder, "shims") / "shims"
    flags = ["-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-D_GNU_SOURCE", "-U_FORTIFY_SOURCE"]
    sources = [*shims.glob("*/*.c"), "-Wl,-z,now,-z,nodelete", "-l:libdl.so.2"]
    library = folder / "libckptscope.so"
    subprocess.run(["cc", *flags, "-I.", "-o", library, *sources], cwd=shims, check=True)
    return library
