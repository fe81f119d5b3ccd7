"""What the driver does in each phase, told apart by the client's clock and not by the pipe."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ckptscope.decoders.names import Namer
from ckptscope.experiments.protocol.inference import Facts, agreed
from ckptscope.experiments.protocol.steps import ACTIONS, Session
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile
from ckptscope.tracer.capture.records import Flag, Kind, Rows, Tag

_MAP_ANONYMOUS = 0x20


def phase_rows(rows: Rows, session: Session) -> dict[str, Rows]:
    """Of the last plain use of each action."""
    found = {}
    for step in session["steps"]:
        if step["verb"] in ACTIONS and not step["in_wrong_state"] and not step["pairs"]:
            inside = (rows["start_ns"] >= step["start_ns"]) & (rows["start_ns"] <= step["end_ns"])
            found[step["verb"]] = rows[inside]
    return {name: found[name] for name in ACTIONS if name in found}


def namer_for(capture: CaptureFile) -> Namer:
    return Namer(tables.select(capture.meta.get("driver")), capture.paths)


def calls(phases: dict[str, Rows], namer: Namer) -> Facts:
    facts: Facts = {}
    for phase, rows in phases.items():
        counts = Counter(filter(None, namer.names(rows).tolist()))
        facts[f"{phase}.all"] = counts.total()
        facts |= {f"{phase}.{name}": count for name, count in sorted(counts.items())}
    return facts


def struct_sizes(capture: CaptureFile, namer: Namer) -> Facts:
    """Only the sizes that libcuda itself stated: UVM commands and most classes state none."""
    sizes: dict[str, set[int]] = {}
    for block in capture.blocks():
        escapes, names = namer.names(block.rows, "escape"), namer.names(block.rows)
        for record, escape, name in zip(block.records(), escapes, names, strict=True):
            for key, tag, assumed in (
                (escape, Tag.ARG_IN, Flag.ASSUMED_ARG),
                (name if name != escape else "", Tag.PARAMS_IN, Flag.ASSUMED_PARAMS),
            ):
                if key and tag in record.parts and not record.flags & (assumed | Flag.UNREADABLE):
                    sizes.setdefault(key, set()).add(len(record.parts[tag]))
    return {name: agreed(sizes[name]) for name in sorted(sizes)}


def _yes(condition: object) -> str:
    return "yes" if condition else "no"


def staging(phases: dict[str, Rows]) -> Facts:
    """The buffer is taken to be the largest writable anonymous map that the checkpoint leaves."""
    out, back = phases["checkpoint"], phases["restore"]

    def unmaps(rows: Rows) -> list[tuple[int, int]]:
        return list(rows[rows["kind"] == Kind.MUNMAP][["addr", "length"]].tolist())

    anonymous = (out["kind"] == Kind.MMAP) & (out["map_flags"] & _MAP_ANONYMOUS != 0)
    maps = out[anonymous & (out["prot"] != 0)][["length", "ret", "map_flags"]].tolist()
    left = [found for found in maps if (found[1], found[0]) not in unmaps(out)]
    if not left:
        return {"maps": 0}
    length, address, flags = max(left)
    return {
        "maps": len(left),
        "flags": hex(flags),
        "whole_pages": _yes(length % 4096 == 0),
        "unmapped_by_restore": _yes((address, length) in unmaps(back)),
    }


def _copy_pattern(copies: Rows, staged: int) -> Sequence[int | str | None]:
    if not len(copies):
        return [None] * 4
    lengths, counts = np.unique(copies["length"], return_counts=True)
    chunk = int(lengths[np.argmax(lengths * counts)])
    _, uses = np.unique(copies["offset"][copies["length"] == chunk], return_counts=True)
    threads = len(np.unique(copies["tid"]))
    return (
        chunk,
        int(np.count_nonzero(uses > 1)),
        threads,
        round(100 * int(lengths @ counts.astype(np.uint64)) / staged),
    )


def copy_pattern(phases: dict[str, Rows]) -> Facts:
    """The shim records copies only in the phases of a protocol that it knows."""
    out = phases["checkpoint"]
    staged = int(out["length"][out["flags"] & Flag.STAGING != 0].max(initial=1))
    names = ("chunk_bytes", "bounce_buffers", "threads", "percent_of_staging")
    facts: Facts = {}
    for phase in ("checkpoint", "restore"):
        values = _copy_pattern(phases[phase][phases[phase]["kind"] == Kind.COPY], staged)
        facts |= {f"{phase}.{name}": value for name, value in zip(names, values, strict=True)}
    return facts
