"""Look into, and edit, the GPU state of a checkpointed or parked process.

The image is the driver's staging buffer, followed by any memory that the direct path has moved.
Offsets count from its start.

Example: ckptscope image map --pid 4121
"""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ckptscope import text
from ckptscope.cli import _arguments
from ckptscope.cli._actions import add_actions
from ckptscope.cli._output import note, print_json, print_table
from ckptscope.errors import UsageError
from ckptscope.files import IMAGE, PLOT, check_output
from ckptscope.image import values
from ckptscope.image.base import Advance, ImageSource
from ckptscope.image.bounds import SOURCES
from ckptscope.image.live import LiveImage
from ckptscope.image.saved import SavedImage, save
from ckptscope.interrupts import treat_all_as_ctrl_c

_MOST_VALUES = 1 << 20


def _offset(typed: str) -> int:
    try:
        if (value := int(typed, 0)) >= 0:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{typed!r} is not an offset. Write one such as 4096 or 0x1000")


def configure(parser: ArgumentParser) -> None:
    actions = add_actions(parser, _map, _find, _read, _write, _save)
    mapping, finding, reading, writing, saving = actions
    parser.set_defaults(file=None)
    for each in actions:
        _arguments.add_pid(each, required=each in (writing, saving))
    for each in (mapping, finding, reading):
        each.add_argument("file", nargs="?", type=Path, metavar="FILE", help="or a saved image")
    add = mapping.add_argument
    add("--capture", type=Path, help="an earlier cycle of this process, to place its allocations")
    add("--plot", type=Path, metavar="FILE.png", help="draw it in a PNG, SVG or PDF file too")
    add = finding.add_mutually_exclusive_group(required=True).add_argument
    add("--value", action="append", help="of --type; repeat it for several in a row")
    add("--kernel", metavar="NAME", help="a kernel of the file given with --binary")
    add = finding.add_argument
    add("--binary", type=Path, metavar="FILE", help="a cubin, fatbin, executable or library")
    add("--alone", action="store_true", help="only matches with 256 bytes of zeros on each side")
    add("--limit", type=_arguments.whole_number(1), default=100, metavar="N", help="(default: 100)")
    for each in (reading, writing):
        add = each.add_mutually_exclusive_group(required=True).add_argument
        add("--offset", type=_offset, help="as `find` prints it")
        add("--gpu-address", type=_offset, metavar="POINTER", help="in the direct path's memory")
    for each in (finding, reading, writing):
        each.add_argument("--type", choices=values.TYPES, default="i32", help="(default: i32)")
    add = reading.add_argument
    add("--count", type=_arguments.whole_number(1), default=1, metavar="N", help="of values")
    add = writing.add_argument
    add("--value", action="append", required=True, help="repeat it for several in a row")
    add("--force", action="store_true", help="write even if the image's bounds are an estimate")
    add = saving.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the file to write")


def run(args: Namespace) -> int | None:
    if (args.pid is None) == (args.file is None):
        raise UsageError("give either --pid or a saved image")
    status: int | None = args.action(args)
    return status


def _open(args: Namespace) -> ImageSource:
    image = SavedImage(args.file) if args.file else LiveImage(args.pid)
    if not image.bounds.exact:
        note(f"The image's bounds are {SOURCES[image.bounds.source]}.")
    if image.owners:
        note(image.describe_imports())
    return image


@contextmanager
def _progress(doing: str, image: ImageSource) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import console, progress

    amounts = progress.DownloadColumn(binary_units=True), progress.TimeRemainingColumn()
    columns = doing, progress.BarColumn(), *amounts
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(doing, total=image.bounds.length)
        yield lambda step: bar.advance(task, step)


def _json(image: ImageSource, found: dict[str, Any]) -> None:
    address, length, source = image.bounds
    print_json({"address": address, "bytes": length, "bounds": source, **found})


def _map(args: Namespace) -> None:
    """Classify each 4 KiB page as zeros, sparse, code or dense, and draw the image.

    Example: ckptscope image map --pid 4121 --capture cycle.ckpt --plot image.png
    """
    from ckptscope.image import drawing
    from ckptscope.image.anatomy import survey

    if args.plot:
        from ckptscope import plots
        from ckptscope.image import plot

        plots.check_name(args.plot)
        check_output(args.plot, *filter(None, (args.file, args.capture)), kind=PLOT)
    with _open(args) as image:
        placed = []
        if args.capture and image.staging_bytes:
            from ckptscope.analysis.allocations import allocations
            from ckptscope.cli._notices import reading

            with reading(args.capture) as capture:
                placed = allocations(capture, image.staging_bytes)
            if unplaced := image.staging_bytes - sum(each.length for each in placed):
                note(f"The capture does not say what the last {text.size(unplaced)} belong to.")
        placed += image.allocations
        with _progress("Classifying", image) as advance:
            anatomy = survey(image, advance)
    found = anatomy.as_json() | {"allocations": [each.as_json() for each in placed]}
    if args.json:
        _json(image, found)
    else:
        print("\n".join(drawing.lines(anatomy)))
        if placed:
            print()
            print_table(*drawing.allocation_table(anatomy, placed))
    if args.plot:
        plots.save(plot.anatomy(found | {"bytes": image.bounds.length}), args.plot)


def _find(args: Namespace) -> int:
    """Find a value, some bytes or a kernel. Exits with 1 if it is not there.

    A kernel is looked for by its first four instructions that the loader does not patch, and
    `same` says how much of it matches.

    Example: ckptscope image find --pid 4121 --value 101 --alone
    Example: ckptscope image find --pid 4121 --type hex --value deadbeef
    Example: ckptscope image find saved.img --kernel increment --binary ./counter
    """
    from ckptscope.image import search

    if (args.kernel is None) != (args.binary is None):
        raise UsageError("--kernel and --binary go together")
    if args.kernel and args.alone:
        raise UsageError("--alone is for values")
    if args.binary:
        from ckptscope.image.kernels import find_kernels

        kernels = find_kernels(args.binary, args.kernel)
    else:
        needle = values.pack(args.type, args.value)
    with _open(args) as image, _progress("Searching", image) as advance:
        options = args.limit + 1, advance
        if args.binary:
            found = [match._asdict() for match in search.find_code(image, kernels, *options)]
        else:
            found = [m._asdict() for m in search.find(image, needle, args.alone, *options)]
    more, found = len(found) > args.limit, found[: args.limit]
    if args.json:
        _json(image, {"matches": found, "more": more})
    elif found:
        print_table(list(found[0]), ([_cell(*item) for item in row.items()] for row in found), 4)
    if more or not found:
        note("There are more. Raise --limit, or try --alone." if more else "It is not there.")
    return 0 if found else 1


def _cell(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return format(value, {"offset": "#x", "same": ".0%"}.get(key, ""))


def _spelled(found: list[values.Value]) -> str:
    return " ".join(map(str, found))


def _place(args: Namespace, image: ImageSource) -> int:
    return int(args.offset) if args.gpu_address is None else image.offset_of(args.gpu_address)


def _read(args: Namespace) -> None:
    """Print typed values.

    Example: ckptscope image read --pid 4121 --offset 0x420000 --type f32 --count 4
    """
    if args.count > _MOST_VALUES:
        raise UsageError(f"--count is at most {_MOST_VALUES}; `image save` takes all of it")
    with _open(args) as image:
        offset = _place(args, image)
        data = image.read(offset, args.count * values.size_of(args.type))
        image.confirm()
    if args.json:
        _json(image, {"offset": offset, "values": values.unpack(args.type, data)})
    else:
        print(_spelled(values.unpack(args.type, data)))


def _write(args: Namespace) -> None:
    """Replace typed values, and print the old ones. The GPU gets them at the restore.

    It refuses unless the process is suspended and the range is certain to be in the image.

    Example: ckptscope image write --pid 4121 --offset 0x420000 --value 424242
    """
    data = values.pack(args.type, args.value)
    with LiveImage(args.pid) as image:
        offset = _place(args, image)
        before = image.write(offset, data, force=args.force)
    old, new = values.unpack(args.type, before), values.unpack(args.type, data)
    if args.json:
        _json(image, {"offset": offset, "old": old, "new": new})
    else:
        print(f"{offset:#x}: was {_spelled(old)}, is now {_spelled(new)}")


def _save(args: Namespace) -> None:
    """Copy the image to a sparse, private file that map, find and read also open.

    It is for looking at: no process can be restored from it.

    Example: ckptscope image save --pid 4121 -o saved.img
    """
    check_output(args.output, kind=IMAGE)
    treat_all_as_ctrl_c()
    with _open(args) as image, _progress("Saving", image) as advance:
        stored = save(image, args.output, advance)
    if args.json:
        _json(image, {"stored_bytes": stored})
    else:
        whole = text.size(image.bounds.length)
        note(f"Wrote {args.output}: {text.size(stored)} of data in an image of {whole}.")
