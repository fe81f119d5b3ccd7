"""Find the compiled libraries of this installation."""

import os
import sys

from ckptscope.errors import Error


def find(name: str) -> str:
    for folder in sys.modules["ckptscope"].__path__:  # an editable install has two
        if os.path.isfile(path := os.path.join(folder, name)):
            return path
    raise Error(f"{name} is missing from this installation. Install ckptscope again with pip.")
