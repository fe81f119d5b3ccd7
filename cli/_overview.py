"""What `ckptscope --help` shows: the commands, by the job that they are for."""

import argparse
import os
import shutil
import textwrap
from importlib.metadata import version

GROUPS = {
    "Start here": "serve run suspend resume doctor",
    "Serve": "models snapshot",
    "Operate": "ps state status boost prepare shim lock checkpoint restore unlock toggle",
    "Study": "demo cycle explain report sweep ceiling watch trace show hist objects diff replay "
    "import export image protocol abi",
}
_FOLDER = os.path.join(os.path.dirname(__file__), "commands")
_INDENT = 14


def _line(name: str) -> str:
    """Its docstring is read and not imported, which would take seconds for all of them."""
    with open(os.path.join(_FOLDER, f"{name}.py"), encoding="utf-8") as source:
        summary = source.readline().strip('"\n')
    width = max(shutil.get_terminal_size().columns - 2, 2 * _INDENT)
    start = f"  {name}".ljust(_INDENT)
    return textwrap.fill(summary, width, initial_indent=start, subsequent_indent=" " * _INDENT)


def parser(commands: list[str]) -> argparse.ArgumentParser:
    groups = ("\n".join([f"{job}:", *map(_line, names.split())]) for job, names in GROUPS.items())
    made = argparse.ArgumentParser(
        prog="ckptscope",
        usage="ckptscope COMMAND ...",
        description="\n\n".join(
            ["See, drive and speed up NVIDIA's CUDA checkpoint and restore.", *groups]
        ),
        epilog="`ckptscope COMMAND --help` says more.\nExample: ckptscope demo",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    made.add_argument("--version", action="version", version=f"ckptscope {version('ckptscope')}")
    made.add_argument("command", metavar="COMMAND", choices=commands, help=argparse.SUPPRESS)
    return made
