"""The terminal summary that `cycle`, `report` and `demo` print."""

from pathlib import Path

from ckptscope.analysis.cycles import Comparison
from ckptscope.analysis.explain.explanation import explanations
from ckptscope.analysis.report import side_by_side, summary
from ckptscope.cli._output import note, print_table
from ckptscope.text import printable


def print_summary(found: Comparison) -> None:
    if alarm := summary.alarm(found):
        print(f"{alarm}\n")
    print(printable(f"{summary.subject(found.meta)}, on {summary.machine(found.meta)}"))
    print(summary.headline(found))
    for finding in summary.findings(found, explanations(found)):
        print(printable(f"  {finding}"))
    makers = summary.phases_table, summary.direct_table, summary.ranks_table, summary.modes_table
    for table in (make(found) for make in makers):
        if table.rows:
            print()
            print_table(*table)
    print()
    print("\n".join(summary.about_rates(found) + summary.remarks(found)), flush=True)
    for warning in summary.warnings(found):
        if warning != alarm:
            note(warning)


def print_summaries(captures: list[Comparison]) -> None:
    """Print how the captures compare, if there are several, and then each under its name."""
    names = side_by_side.file_names(captures)
    if len(captures) > 1:
        for name, found in zip(names, captures, strict=True):
            if alarm := summary.alarm(found):
                print(printable(f"{name}: {alarm}"))
    for trouble in side_by_side.troubles(captures):
        print(printable(trouble))
    if entries := side_by_side.entries(captures):
        print(printable(side_by_side.headline(entries)))
        print(*(printable(f"  {line}") for line in side_by_side.findings(entries)), "", sep="\n")
        print_table(*side_by_side.times_table(entries))
        print()
        print_table(*side_by_side.parts_table(entries))
    for name, found in zip(names, captures, strict=True):
        if len(captures) > 1:
            print(f"\n== {printable(name)}")
        print_summary(found)


def write_report(captures: list[Comparison], path: Path, banner: str | None = None) -> None:
    from ckptscope.analysis.report import page  # matplotlib takes half a second to load

    page.write(captures, path, banner)
    note(f"Wrote {path}.")
