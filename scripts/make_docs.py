"""Write the parts of the docs that come from the code and the bundled data.

Usage: .venv/bin/python scripts/make_docs.py
"""

import argparse
import importlib
import json
from collections.abc import Iterator
from inspect import cleandoc
from pathlib import Path

from ckptscope import plots
from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.report import cycle_plots, scaling_plots, summary
from ckptscope.analysis.scaling import Sweep
from ckptscope.cli._main import commands
from ckptscope.cli._overview import GROUPS
from ckptscope.experiments.measure.demo import RECORDING
from ckptscope.text import GIB
from ckptscope.tracer.capture.reader import CaptureFile

ROOT = Path(__file__).resolve().parents[1]
INTRODUCTION = """# Commands

<!-- Written by scripts/make_docs.py from the commands' own help. -->

Data goes to stdout; progress and errors go to stderr. The exit status is 0 on success, 1 on
failure, 2 on wrong usage and 130 after an interrupt. Sizes are written like `512MiB` or `8GiB`;
`G` is binary too, and `GB` is 10⁹ bytes. The second executable, `ckptscope-cuda-checkpoint`, is in
[operating.md](operating.md#the-stand-in-for-cuda-checkpoint).
"""


def _argument(action: argparse.Action) -> str:
    value = action.metavar or "|".join(map(str, action.choices or ())) or action.dest.upper()
    words = [", ".join(action.option_strings), "" if action.nargs == 0 else value]
    about = (action.help or "") % vars(action)
    if action.required and action.option_strings:
        about += " (required)"
    cells = f"`{' '.join(filter(None, words))}`", about.strip()
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _section(name: str, parser: argparse.ArgumentParser, level: int) -> Iterator[str]:
    yield f"{'#' * level} {name}"
    for paragraph in cleandoc(parser.description or "").split("\n\n"):
        is_verbatim = "Example" in paragraph or "\n  " in paragraph
        yield f"```\n{paragraph}\n```" if is_verbatim else paragraph
    groups = [a for a in parser._actions if isinstance(a, argparse._SubParsersAction)]
    shown = (a for a in parser._actions if a.dest != "help" and a.help != argparse.SUPPRESS)
    plain = [a for a in shown if a not in groups]
    if plain:
        yield "\n".join(["| Argument | Meaning |", "|---|---|", *map(_argument, plain)])
    for group in groups:
        for action, inner in group.choices.items():
            yield from _section(f"{name} {action}", inner, level + 1)


def command_reference() -> str:
    blocks = [
        f"**{job}:** " + " · ".join(f"[{name}](#{name})" for name in names.split())
        for job, names in GROUPS.items()
    ]
    for name in commands():
        command = importlib.import_module(f"ckptscope.cli.commands.{name}")
        parser = argparse.ArgumentParser(description=command.__doc__)
        command.configure(parser)
        blocks += _section(name, parser, 2)
    return INTRODUCTION + "\n" + "\n\n".join(blocks) + "\n"


def main() -> None:
    docs = ROOT / "docs"
    (docs / "commands.md").write_text(command_reference())
    log = json.loads((ROOT / "notebooks/data/sweep/log.json").read_text())
    sweep = Sweep.from_json(log["results"]["sweep"][0])
    cycles = summary.shown_cycles(Comparison(CaptureFile(RECORDING)))
    for name, figure in (
        ("timeline", cycle_plots.timeline(cycles)),
        ("sizes", scaling_plots.across_sizes(sweep)),
        ("steps", scaling_plots.step_by_step(sweep, 8 * GIB)),
    ):
        plots.save(figure, docs / f"{name}.png")


if __name__ == "__main__":
    main()
