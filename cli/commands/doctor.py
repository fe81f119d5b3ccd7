"""Say whether checkpoints will work here, how fast, and what to change.

With a pid it also says what would block that process, what it leaves open, what would stop CRIU,
and how long it should take. It changes nothing, and exits with 1 if it finds a blocker.

Example: ckptscope doctor --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.checkpoint.doctor.examination import examine
from ckptscope.cli import _arguments, _operating
from ckptscope.cli._output import print_json, print_table


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser, required=False)
    _operating.add_backend(parser)
    _arguments.add_json(parser)


def run(args: Namespace) -> int:
    findings = examine(args.pid, args.backend)
    if args.json:
        print_json([finding._asdict() for finding in findings])
    else:
        rows = []
        for check, level, detail, remedy in findings:
            rows += [(check, level, detail), *([("", "", f"-> {remedy}")] if remedy else [])]
        print_table(("check", "level", "finding"), rows, left=3)
    return int(any(finding.level == "blocker" for finding in findings))
