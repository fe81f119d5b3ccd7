"""A command line, as people write it for a shell, turned into the words that they meant."""

import re
import shlex

from ckptscope.serving.config.document import Items, Text, Value, is_null
from ckptscope.serving.config.placeholders import Scope, at_home

_QUOTED = r""""(?:\\[\s\S]|[^"\\])*"|'[^']*'|\\[\s\S]"""
_COMMENT = re.compile(rf"{_QUOTED}|(?<!\S)(#.*)")
_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#.*\n?")
_FOR_A_SHELL = re.compile(r"(?<!\S)(?:&&?|\|\|?|;|[12&]?>\S*|<)(?!\S)|\$\(|`")
# What a word processor or a web page makes of a dash, a quote or a space.
_TYPESET = re.compile(r"(?<!\S)[\u2010-\u2015\u2212\u2018\u201c]|[\xa0\u200b\u202f\ufeff]")


def _without_comments(text: str) -> str:
    def cut(match: re.Match[str]) -> str:
        if match[1] and not re.match(r"#(\s|-|$)", match[1]):
            raise ValueError(
                f"{match[1].split()[0]} could be a comment or a word. Put a space after the #, "
                "or the word in quotes."
            )
        return "" if match[1] else match[0]

    return _COMMENT.sub(cut, _COMMENT_LINE.sub("", text))


def _source(text: Text) -> str:
    """Its text without comments. One in a `>` block ends with its line, though YAML joins them."""
    if text.unfolded is not None and (cut := _without_comments(text.unfolded)) != text.unfolded:
        return " ".join(line.strip().removesuffix("\\") for line in cut.splitlines())
    if text.unfolded is not None and re.search(r"(?m)\\[ \t]*$", text.unfolded):
        return " ".join(line.strip().removesuffix("\\") for line in text.unfolded.splitlines())
    return re.sub(r"\\[ \t]*(\n|$)", " ", _without_comments(text))


def _split(line: str) -> list[str]:
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise ValueError(f"the command cannot be split into words: {error}.") from None
    unquoted = re.sub(_QUOTED, "_", line)
    if found := _FOR_A_SHELL.search(unquoted):
        raise ValueError(
            f"no shell runs the command, so {found[0]} would be passed as it is. Write "
            "sh -c '...' around the command, or put that word in quotes."
        )
    if found := _TYPESET.search(unquoted):
        raise ValueError(
            f"the command has {found[0]!a}, a typeset dash, quote or space. Type the plain one, "
            "or put that word in quotes."
        )
    return words


def words_of(value: Value, scope: Scope, kept: tuple[str, ...]) -> tuple[str, ...]:
    """Return the words of a line or a list. The placeholders `kept` stay in them."""
    if is_null(value):
        raise ValueError("the value is missing.")
    if isinstance(value, Text):
        words = _split(scope.with_macros(_source(value), _source))
    elif isinstance(value, Items) and all(isinstance(item, Text) for item in value):
        words = [scope.with_macros(str(item)) for item in value]
    else:
        raise ValueError("a line or a list of words is needed here.")
    if not words:
        raise ValueError("the command is empty.")
    meant = []
    for before, word in zip(["", *words], words, strict=False):
        is_script = re.fullmatch("-[a-z]*c", before) and words[0].endswith("sh")
        meant.append(word if is_script else at_home(scope.refuse_unbraced(word)))
    return tuple(scope.with_variables(word, kept) for word in meant)
