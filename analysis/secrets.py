"""Name a program without its arguments, any of which may be a secret."""

import os
import re
from collections.abc import Sequence

from ckptscope.tracer.capture.meta import Meta

_SHORTEST_SECRET = 8  # shorter words would match by chance


def program_name(command: Sequence[str]) -> str:
    """Return the program's name and, for Python, its script or module. `…` stands for the rest."""
    # A program that sets its own title may put its whole command line in the first word.
    first, *rest = [*(command[0].split() or [""]), *command[1:]]
    words = [os.path.basename(first)]
    if re.fullmatch(r"python[0-9.]*", words[0]):
        while rest and re.fullmatch(r"-[BEIOPSsu]+", rest[0]):
            del rest[0]
        if len(rest) > 1 and rest[0] == "-m" and re.fullmatch(r"[\w.]+", rest[1]):
            words += [rest.pop(0), rest.pop(0)]
        elif rest and re.fullmatch(r"[\w./][\w./-]*\.py", rest[0]):
            words.append(os.path.basename(rest.pop(0)))
    return " ".join([*words, "…"] if rest else words)


def without_arguments(message: str, meta: Meta) -> str:
    """Return the message without any long argument of the capture's programs."""
    commands = [meta.get("command", []), *(p["command"] for p in meta.get("processes", []))]
    words = {word.rpartition("=")[2] or word for command in commands for word in command[1:]}
    for word in sorted(words, key=len, reverse=True):
        if len(word) >= _SHORTEST_SECRET:
            message = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", "…", message)
    return message
