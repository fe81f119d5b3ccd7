"""YAML as a tree in which every value knows its line, and every scalar is still its own text.

YAML's own typing would turn the model `3.10` into 3.1, and the variable `no` into False.
"""

import re
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from ckptscope.errors import Error
from ckptscope.text import MIB, size

_LARGEST_FILE = 2 * MIB
_MOST_VALUES = 500_000  # once every alias is spelled out
_DEEPEST = 64
_STANDARD_TAG = "tag:yaml.org,2002:"
_IN_TYPESET_QUOTES = re.compile("[\u2018\u201c\u201e].*[\u2019\u201d\u201c]")
_STRAYS = {
    "\t": "Indent with spaces, not tabs.",
    "\xa0": "It has a no-break space, as in text copied from a page. Type a plain one.",
    "```": "Remove Markdown's fence.",
}


class Text(str):
    """A scalar. `kind` is YAML's guess at its type, and `unfolded` has the lines of a `>` block."""

    line: int
    kind: str
    unfolded: str | None

    def __new__(cls, text: str, line: int, kind: str = "str") -> "Text":
        made = super().__new__(cls, text)
        made.line, made.kind, made.unfolded = line, kind, None
        return made


class Items(list["Value"]):
    def __init__(self, items: Any, line: int) -> None:
        super().__init__(items)
        self.line = line


class Pairs(dict[Any, "Value"]):
    """A mapping. Its keys are `Text`, and may be looked up by plain strings."""

    def __init__(self, pairs: Any, line: int) -> None:
        super().__init__(pairs)
        self.line = line

    def line_of(self, name: str) -> int:
        return next((key.line for key in self if key == name), self.line)


Value: TypeAlias = Text | Items | Pairs


class Remarks:
    """What there is to say about a file, as lines and words. Only `mistakes` stop it loading."""

    def __init__(self) -> None:
        self.mistakes: dict[tuple[int, str], None] = {}
        self.notices: dict[tuple[int, str], None] = {}

    def mistake(self, line: int, words: str) -> None:
        self.mistakes[line, words] = None

    def notice(self, line: int, words: str) -> None:
        self.notices[line, words] = None

    def pairs(self, value: Value | None) -> Pairs:
        """Return the value if it is a mapping, and otherwise an empty one."""
        if isinstance(value, Pairs):
            return value
        if value is not None and not is_null(value):
            self.mistake(value.line, "`name: value` lines are needed here.")
        return Pairs({}, value.line if value is not None else 1)


def is_null(value: object) -> bool:
    return isinstance(value, Text) and value.kind == "null"


def items(value: Value) -> list[Value]:
    """A list's items. One value stands for a list of one."""
    return value if isinstance(value, Items) else [value]


class _Unreadable(Exception):
    def __init__(self, node: yaml.Node, problem: str) -> None:
        super().__init__(node.start_mark.line + 1, problem)


def _weigh(node: yaml.Node, known: dict[int, int | None], depth: int = 0) -> int:
    """Count the values below a node without spelling out its aliases, which could take years."""
    if id(node) in known:
        if (weight := known[id(node)]) is None:
            raise _Unreadable(node, "this value contains itself.")
        return weight
    if depth > _DEEPEST:
        raise RecursionError
    known[id(node)] = None
    if isinstance(node, yaml.ScalarNode):
        weight = 1 + len(node.value) // 64
    else:
        is_list = isinstance(node, yaml.SequenceNode)
        children = node.value if is_list else [part for pair in node.value for part in pair]
        weight = 1 + sum(_weigh(child, known, depth + 1) for child in children)
    if weight > _MOST_VALUES:
        raise _Unreadable(node, f"its aliases expand to over {_MOST_VALUES:,} values. Use fewer.")
    known[id(node)] = weight
    return weight


def _convert(node: yaml.Node, remarks: Remarks) -> Value:
    start, line = node.start_mark, node.start_mark.line + 1
    if not node.tag.startswith(_STANDARD_TAG):
        remarks.mistake(line, f"the tag {node.tag} is not known. Write a variable as ${{NAME}}.")
    if isinstance(node, yaml.SequenceNode):
        return Items((_convert(item, remarks) for item in node.value), line)
    if isinstance(node, yaml.ScalarNode):
        text = Text(node.value, line, node.tag.removeprefix(_STANDARD_TAG))
        if not node.style and _IN_TYPESET_QUOTES.fullmatch(text):
            remarks.mistake(line, "typeset quotes would be part of the value. Type plain ones.")
        if node.style == ">" and start.buffer:
            source = start.buffer[start.pointer : node.end_mark.pointer]
            text.unfolded = "\n".join(source.splitlines()[1:])
        return text
    merged: dict[Text, Value] = {}
    own: dict[Text, Value] = {}
    for key_node, value_node in node.value:
        key, value = _convert(key_node, remarks), _convert(value_node, remarks)
        if not isinstance(key, Text) or not key.strip() or is_null(key):
            remarks.mistake(key.line, "a name is needed before the colon. Put it in quotes.")
        elif key.kind == "merge":
            for source in reversed(items(value)):
                merged.update(remarks.pairs(source))
        elif key in own:
            remarks.mistake(key.line, f"`{key}` is given twice.")
        else:
            own[key] = value
    return Pairs(merged | own, line)


def read(path: Path, remarks: Remarks) -> Value | None:
    """Return the file's tree, or None, with a mistake, if it has none."""
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise Error(f"Cannot read {path}: {error.strerror}. Name a YAML file of models.") from None
    if len(raw) > _LARGEST_FILE:
        raise Error(f"{path} is larger than {size(_LARGEST_FILE)}. Name a YAML file of models.")
    line = 1
    try:
        if not (root := yaml.compose(raw, yaml.SafeLoader)):
            return Pairs({}, line)
        _weigh(root, {})
        return _convert(root, remarks)
    except _Unreadable as error:
        line, problem = error.args
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"this is not YAML: {error.problem}."
        if error.context_mark and error.context_mark.line + 1 != line:
            problem = f"{problem[:-1]}, {error.context} from line {error.context_mark.line + 1}."
        if error.problem_mark and (source := error.problem_mark.buffer):
            near = "\n".join(source.split("\n")[max(line - 2, 0) : line])
            problem += "".join(f" {hint}" for stray, hint in _STRAYS.items() if stray in near)
    except yaml.reader.ReaderError as error:
        line = raw[: error.position].count(b"\n") + 1
        problem = "this is not text. Save the file as UTF-8."
    except RecursionError:
        problem = "it is nested too deeply."
    remarks.mistake(line, problem)
    return None
