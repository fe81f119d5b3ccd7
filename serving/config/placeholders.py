"""What `${NAME}` stands for: a macro, the model's name, or a variable of the environment."""

import os
import re
from collections.abc import Callable, Mapping

from ckptscope.serving.config.document import Text

PORT = "${PORT}"  # these two are filled in when the command is run
PID = "${PID}"
RESERVED = ("PORT", "PID", "MODEL_ID")
_LONGEST = 128 << 10  # Linux passes no longer argument to a program
_PLACEHOLDER = re.compile(r"(\$?)\$\{([^{}]*)\}")
_UNBRACED = re.compile(r"(?<![^=:/])(\$?)\$([A-Za-z_]\w*)")


class Scope:
    """Expands the values of one model, or of the top level.

    It notes the `variables` that it has read, of which the `secrets` went into keys. It gathers
    `problems`, so that one value can have several.
    """

    def __init__(self, macros: Mapping[str, Text], model: str | None = None) -> None:
        self.variables: set[str] = set()
        self.secrets: set[str] = set()
        self.problems: list[str] = []
        self._macros, self._model = macros, model

    def expand(self, text: str) -> str:
        return self.with_variables(self.with_macros(text))

    def with_macros(self, text: str, source: Callable[[Text], str] = str) -> str:
        """Put in what may be several words of a command. `source` gives a macro's text."""
        done: dict[str, str | None] = {}

        def spell(text: str) -> str:
            length = len(text)

            def counted(match: re.Match[str]) -> str:
                nonlocal length
                found = value(match)
                length += len(found) - len(match[0])
                if length > _LONGEST:
                    raise ValueError(f"its macros expand to over {_LONGEST:,} characters.")
                return found

            return _PLACEHOLDER.sub(counted, text)

        def value(match: re.Match[str]) -> str:
            escaped, name = match.groups()
            if not escaped and name.startswith("env."):
                return self._variable(name.removeprefix("env."), match[0]).replace("${", "$${")
            if not escaped and name == "MODEL_ID" and self._model:
                return self._model.replace("${", "$${")
            if escaped or name not in self._macros:
                return match[0]
            if name not in done:
                done[name] = None
                done[name] = spell(source(self._macros[name]))
            if (found := done[name]) is None:
                raise ValueError(f"the macro `{name}` uses itself.")
            return found

        try:
            return spell(text)
        except RecursionError:
            raise ValueError("its macros are nested too deeply.") from None

    def with_variables(self, word: str, kept: tuple[str, ...] = (PORT,)) -> str:
        """Put in the environment's values. The placeholders `kept` stay."""

        def value(match: re.Match[str]) -> str:
            if match[1]:
                return match[0][1:]
            return match[0] if match[0] in kept else self._variable(match[2], match[0])

        return _PLACEHOLDER.sub(value, word)

    def refuse_unbraced(self, word: str) -> str:
        """`$HOME/x` would reach the program as it is. `$$HOME/x` says that this is meant."""

        def check(match: re.Match[str]) -> str:
            name = match[2]
            if not (name.isupper() or name in os.environ or name in self._macros):
                return match[0]
            if not match[1]:
                self.problems.append(
                    f"no shell reads this, so ${name} would stay as it is. "
                    f"Write ${{{name}}}, or $${name} to keep it."
                )
            return f"${name}"

        # With spaces, it may be a script for `sh -c`.
        return word if re.search(r"\s", word) else _UNBRACED.sub(check, word)

    def _variable(self, name: str, written: str) -> str:
        self.variables.add(name)
        if re.fullmatch(r"\w+", name) and name in os.environ:
            return os.environ[name]
        remedy = "Set it or add it to `macros`" if name.isidentifier() else "Add it to `macros`"
        self.problems.append(f"{written} is not set. {remedy}, or write ${written} to keep it.")
        return ""


def at_home(word: str) -> str:
    """Expand the `~` of `~/x`, `--flag=~/x` and `a:~/x`, as a shell would."""
    return re.sub(r"(?<![^=:])~[\w.-]*/", lambda match: os.path.expanduser(match[0]), word)
