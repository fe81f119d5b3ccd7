"""The base of every error that is meant for the user."""

from __future__ import annotations

from collections.abc import Iterable


class Error(Exception):
    """A failure whose message names the cause and the remedy.

    `code` is a stable word for the kind of failure, such as `no_room`, and is that of the class.
    The message speaks of no flag. Instead, `options` names the arguments that bear on the remedy,
    and `command` the command that would apply it to the processes `pids`. The command line spells
    those out.
    """

    code = "error"
    options: tuple[str, ...] = ()
    command: str | None = None
    pids: tuple[int, ...] = ()

    def __init__(
        self,
        *args: object,
        options: Iterable[str] = (),
        command: str | None = None,
        pids: Iterable[int] = (),
    ) -> None:
        super().__init__(*args)
        self.options, self.command, self.pids = tuple(options), command, tuple(pids)

    def __reduce__(self) -> tuple[object, ...]:
        """Bypass `__init__`, so that a subclass pickles whatever arguments its own one takes."""
        return _rebuild, (type(self), self.args), vars(self)


def _rebuild(kind: type[Error], args: tuple[object, ...]) -> Error:
    error = kind.__new__(kind)
    error.args = args
    return error


class UsageError(Error):
    """The arguments contradict each other or make no sense."""

    code = "usage"


class NotFound(Error):
    """There is no such process, file or program."""

    code = "not_found"


class NoPermission(Error):
    """We may not do that."""

    code = "no_permission"


class NotInstalled(Error):
    """A package that this needs is missing."""

    code = "not_installed"


def code_of(error: BaseException) -> str:
    """Return the `code` of one of our errors, or a word for the kind of any other exception."""
    if isinstance(error, Error):
        return error.code
    kinds: dict[type[BaseException], str] = {
        KeyboardInterrupt: "cancelled",
        FileNotFoundError: NotFound.code,
        PermissionError: NoPermission.code,
        OSError: "system",
        MemoryError: "system",
    }
    return next((code for kind, code in kinds.items() if isinstance(error, kind)), Error.code)
