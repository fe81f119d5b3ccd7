"""What import-linter does for Python: includes point down, and never go round in a circle."""

import graphlib
import re
from collections import defaultdict

from support.standin import ROOT

# From high to low. Folders on one line do not include each other.
LAYERS = [
    "intercept replica",
    "sharing",
    "guard storing",
    "direct staging",
    "keepers gate",
    "store",
    "control record",
    "base",
]
DEPTH = {folder: depth for depth, line in enumerate(LAYERS) for folder in line.split()}


def includes():
    """By module, such as `direct/path` for its .c and its .h: the others that it includes."""
    found = defaultdict(set)
    for path in (ROOT / "shims").glob("*/*.[ch]"):
        module = f"{path.parent.name}/{path.stem}"
        for name in re.findall(r'#include "(.*)\.h"', path.read_text()):
            other = name.removeprefix("../") if "/" in name else f"{path.parent.name}/{name}"
            found[module] |= {other} - {module}
    return found


def folder(module):
    return module.partition("/")[0]


def test_includes_point_down_the_layers():
    wrong = [
        f"{module} includes {other}"
        for module, others in includes().items()
        for other in others
        if folder(other) != folder(module) and DEPTH[folder(other)] <= DEPTH[folder(module)]
    ]
    assert not wrong


def test_no_modules_include_each_other():
    assert "base/sys" in [*graphlib.TopologicalSorter(includes()).static_order()]
