"""Commands that have actions, each a function whose docstring is its help."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable

from ckptscope.cli import _arguments

Action = Callable[[Namespace], int | None]


def add_actions(parser: ArgumentParser, *functions: Action) -> list[ArgumentParser]:
    """Each takes --json, and sets `args.action` to its function."""
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    parsers = []
    for function in functions:
        about = (
            (function.__doc__ or "").replace("\n    ", "\n").strip()
        )  # `inspect` is slow to load
        added = actions.add_parser(
            function.__name__.lstrip("_"),
            help=about.partition("\n")[0],
            description=about,
            formatter_class=RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        added.set_defaults(action=function)
        _arguments.add_json(added)
        parsers.append(added)
    return parsers
