"""The terminal summary that `cycle`, `report` and `demo` print."""

from pathlib import Path

from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.report import summary
from ckptscope.cli._output import note, print_table
from ckptscope.text import printable


def print_summary(found: Comparison) -> None:
    print(printable(f"{summary.subject(found.meta)}, on {summary.machine(found.meta)}"))
    print(summary.headline(found))
    for table in (summary.phases_table(found), summary.modes_table(found)):
        if table.rows:
            print()
            print_table(*table)
    print()
    print("\n".join(summary.remarks(found)), flush=True)
    for warning in found.warnings:
        note(warning)


def write_report(captures: list[Comparison], path: Path, banner: str | None = None) -> None:
    from ckptscope.analysis.report import page  # matplotlib takes half a second to load

    page.write(captures, path, banner)
    note(f"Wrote {path}.")
