"""Spell an error's remedies as flags and commands, of which the library does not speak."""

from argparse import ArgumentParser

from ckptscope.errors import Error

_OPTIONS = {
    "wait": "--wait waits for room",
    "force": "--force skips this check, at the risk of losing the process",
    "timeout": "--timeout sets how long to wait",
    "device_map": "--device-map names the GPUs to restore onto",
    "tree": "--tree takes them all",
    "backend": "--backend chooses how to reach it",
}
_known_flags: set[str] = set()


def use_flags_of(parser: ArgumentParser) -> None:
    """From now on, do not offer the common flags that this command lacks."""
    _known_flags.clear()
    _known_flags.update(parser._option_string_actions)


def _option(name: str) -> str | None:
    flag = "--" + name.replace("_", "-")
    if name not in _OPTIONS:
        return f"see {flag}"
    return _OPTIONS[name] if flag in _known_flags or not _known_flags else None


def worded(error: BaseException) -> str:
    """Return the error's message, and then the flags and the command that would help."""
    if not isinstance(error, Error):
        return str(error)
    sentences = [str(error)]
    if hints := "; ".join(filter(None, map(_option, error.options))):
        sentences.append(f"{hints[0].upper()}{hints[1:]}.")
    if error.command:
        words = ["ckptscope", error.command, *(f"--pid {pid}" for pid in error.pids)]
        sentences.append(f"The command for that is `{' '.join(words)}`.")
    return " ".join(sentences)
