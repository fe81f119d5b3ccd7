"""Say whether checkpoints will work here, how fast, and what to change.

With a pid it also says what would block each CUDA process at or below it, what would stop CRIU in
any process of that program, and how long a cycle should take.
It changes nothing, and exits with 1 if it finds a blocker.

Example: ckptscope doctor --pid 4121
"""

from argparse import ArgumentParser, Namespace

from ckptscope.checkpoint.doctor.examination import doctor
from ckptscope.checkpoint.doctor.finding import Finding
from ckptscope.cli import _arguments, _operating
from ckptscope.cli._output import print_json, print_table


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser, required=False)
    parser.add_argument("--tree", action="store_true", help="implied: the whole tree is examined")
    _operating.add_backend(parser)
    _arguments.add_json(parser)


def _print(findings: list[Finding]) -> None:
    """The pid gets a column only where there are several."""
    several = len({finding.pid for finding in findings} - {None}) > 1
    rows = [("check", "level", "pid", "finding")]
    for finding in findings:
        rows.append((finding.check, finding.level, str(finding.pid or ""), finding.detail))
        if finding.remedy:
            rows.append(("", "", "", f"-> {finding.remedy}"))
    header, *body = (row if several else (*row[:2], row[3]) for row in rows)
    print_table(header, body, left=len(header))


def run(args: Namespace) -> int:
    findings = doctor(args.pid, backend=args.backend)
    if args.json:
        print_json([finding._asdict() for finding in findings])
    else:
        _print(findings)
    return int(any(finding.level == "blocker" for finding in findings))
