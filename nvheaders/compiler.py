"""Compare a table with what the system's C compiler makes of the same headers."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ckptscope.errors import Error
from ckptscope.nvheaders.checkout import Checkout
from ckptscope.nvheaders.table import Table

# A bit field has no offsetof: fill it with ones and see which bits are set.
_PRELUDE = """
int printf(const char *, ...);
static long set_bits(const void *data, unsigned long size, int want_first) {
    long first = -1, count = 0;
    for (unsigned long i = 0; i < size * 8; i++)
        if (((const unsigned char *)data)[i / 8] >> i % 8 & 1 && !count++) first = i;
    return want_first ? first : count;
}
#define BITS(T, f, first) ({ static T v; __builtin_memset((void *)&v, 0, sizeof v); v.f = -1; \\
                             set_bits((const void *)&v, sizeof v, first); })
"""


class CompilerCheck(NamedTuple):
    structs: int
    facts: int
    disagreements: list[str]

    def summary(self) -> str:
        return (
            f"{self.structs} structs; {self.facts} sizes, offsets and numbers compared; "
            f"{len(self.disagreements)} disagree"
        )


def _c_type(table: Table, name: str) -> str:
    parent, _, member = name.rpartition(".")
    if not (layout := table.struct(parent)) or not (field := layout.field(member)):
        return name
    return f"__typeof__((({_c_type(table, parent)} *)0)->{member}{'[0]' * len(field.dims)})"


def _facts(table: Table) -> Iterator[tuple[str, str, int]]:
    """What is claimed, the C expression for it, and the table's value."""
    for name in table.struct_names:
        layout, c = table.struct(name), _c_type(table, name)
        assert layout
        yield f"size of {name}", f"sizeof({c})", layout.size
        for f in layout.fields:
            where, member = f"{name}.{f.name}", f"(({c} *)0)->{f.name}"
            if f.bits:
                yield f"first bit of {where}", f"BITS({c}, {f.name}, 1)", f.offset * 8 + f.bits[0]
                yield f"width of {where}", f"BITS({c}, {f.name}, 0)", f.bits[1]
                continue
            yield f"offset of {where}", f"__builtin_offsetof({c}, {f.name})", f.offset
            if f.size:  # a flexible array has no sizeof
                yield f"size of {where}", f"sizeof({member})", f.size
            if f.dims:
                element = f"sizeof({member}{'[0]' * len(f.dims)})"
                yield f"element size of {where}", element, table.sizeof(f.type) or 0
    for alias in table.aliases:
        yield f"size of {alias}", f"sizeof({alias})", table.sizeof(alias) or 0
    for entries in (table.escapes, table.controls, table.classes, table.uvm):
        for number, entry in entries.items():
            if entry.name[0].isupper():  # the rest are named after a function, and have no macro
                yield f"number of {entry.name}", f"(unsigned)({entry.name})", number
    for number, name in table.statuses.items():
        yield f"number of {name}", f"(unsigned)({name})", number


def _run(command: list[str], remedy: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise Error(f"Cannot run {command[0]}: {error.strerror}. {remedy}") from None
    if done.returncode:
        lines = [line for line in done.stderr.splitlines() if "error" in line]
        raise Error(f"{command[0]} failed: {(lines or ['no message'])[0]}. {remedy}")
    return done.stdout


def check(table: Table, checkout: Checkout) -> CompilerCheck:
    facts = list(_facts(table))
    # Constants go in an array, which compiles many times faster than as many calls.
    facts.sort(key=lambda fact: fact[1].startswith("BITS"))
    constants = "".join(f"{c},\n" for _, c, _ in facts if not c.startswith("BITS"))
    calls = "".join(f'printf("%ld\\n", {c});\n' for _, c, _ in facts if c.startswith("BITS"))
    program = (
        f"{checkout.includes()}{_PRELUDE}static const long facts[] = {{\n{constants}}};\n"
        "int main(void) {\nfor (unsigned i = 0; i < sizeof facts / sizeof *facts; i++)\n"
        f'printf("%ld\\n", facts[i]);\n{calls}return 0;\n}}\n'
    )
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "facts.c"), str(Path(folder, "facts"))
        source.write_text(program)
        flags = ["-std=gnu11", "-w", *checkout.include_flags(), "-o", binary]
        remedy = "Check that CC names a C compiler and that the table came from this checkout."
        _run([*compiler, *flags, str(source)], remedy)
        answers = _run([binary], "Set TMPDIR to a folder that allows programs.").split()
    disagreements = [
        f"{what}: the table says {value}, the compiler {answer}"
        for (what, _, value), answer in zip(facts, answers, strict=True)
        if value != int(answer)
    ]
    return CompilerCheck(len(table.struct_names), len(facts), disagreements)
