"""A sweep's samples, their medians, and the straight line through them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self, cast

import numpy as np
import pandas as pd

from ckptscope import text
from ckptscope.analysis.breakdown import MOVING
from ckptscope.analysis.cycles import DIRECTION, Cycle
from ckptscope.analysis.report.summary import TextTable
from ckptscope.errors import Error
from ckptscope.tracer.capture.meta import Meta, checked_meta

VERSION = 1
_MACHINE = (
    "tool",
    "created",
    "gpu",
    "driver",
    "libcuda",
    "link",
    "cpu",
    "cores",
    "kernel",
    "huge_pages",
    "ceilings",
)


class Sample(NamedTuple):
    size_bytes: int
    cores: int
    mode: str
    cpu_s: float
    peak_bytes: int
    verified: bool | None
    copied_bytes: int  # in each direction: the data and the context
    accelerated_bytes: int  # the lesser of the two directions
    checkpoint_ns: int
    restore_ns: int
    parts_ns: dict[str, dict[str, int]]

    @classmethod
    def of(
        cls,
        cycle: Cycle,
        size: int,
        cores: int,
        mode: str,
        cpu_s: float,
        peak: int,
        ok: bool | None,
    ) -> Self:
        out, back = (cycle.phases[name] for name in MOVING)
        accelerated = min(phase.accelerated_bytes + phase.direct.total for phase in (out, back))
        moved = out.copied_bytes + out.direct.total, accelerated
        times = out.phase.duration_ns, back.phase.duration_ns
        parts = {name: cycle.phases[name].parts_ns for name in MOVING}
        return cls(size, cores, mode, cpu_s, peak, ok, *moved, *times, parts)


class Fit(NamedTuple):
    """time = fixed + bytes / rate"""

    mode: str
    cores: int
    phase: str
    fixed_s: float
    bytes_per_s: float
    worst_error: float  # the largest relative distance of a median from the line


@dataclass
class Sweep:
    meta: Meta
    samples: list[Sample]

    def medians(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.samples)
        frame["total_ns"] = frame["checkpoint_ns"] + frame["restore_ns"]
        measures = [name for name in frame if str(name).endswith(("_ns", "_s", "_bytes"))]
        measures = [name for name in measures if name not in ("size_bytes", "parts_ns")]
        groups = frame.groupby(["size_bytes", "cores", "mode"], sort=False)
        table = groups[measures].median()
        table["runs"] = groups.size()
        table["least_ns"], table["most_ns"] = groups["total_ns"].min(), groups["total_ns"].max()
        table["verified"] = groups["verified"].agg(all)
        table = table.reset_index()
        stock = table["total_ns"].where(table["mode"] == "stock")
        beside = stock.groupby([table["size_bytes"], table["cores"]]).transform("max")
        beside = beside.fillna(stock.groupby(table["size_bytes"]).transform("min"))
        table["speedup"] = beside / table["total_ns"]
        return table

    def fits(self) -> list[Fit]:
        found = []
        for key, group in self.medians().groupby(["mode", "cores"], sort=False):
            mode, cores = cast(tuple[str, int], key)
            for phase in MOVING if len(group) > 1 else ():
                moved, seconds = group["copied_bytes"], group[f"{phase}_ns"] / 1e9
                # Weighted, or the largest size alone would decide the fixed cost.
                slope, fixed = np.polyfit(moved / text.GIB, seconds, 1, w=1 / seconds)
                error = ((fixed + slope * moved / text.GIB) / seconds - 1).abs().max()
                if slope > 0:
                    found.append(Fit(mode, int(cores), phase, fixed, text.GIB / slope, error))
        return found

    def pinned(self, phase: str) -> float:
        rates: dict[str, Any] = dict(self.meta["ceilings"])
        return float(rates[f"pinned_{DIRECTION[phase]}"])

    def medians_table(self) -> TextTable:
        def rate(row: dict[Any, Any], phase: str) -> str:
            value = row["copied_bytes"] * 1e9 / row[f"{phase}_ns"]
            return f"{text.rate(value)} ({value / self.pinned(phase):.0%})"

        header = ["mode", "size", "cores", "runs", *MOVING, "range of both", "speed-up"]
        header += ["out (of link)", "in (of link)", "CPU", "peak RAM", "accelerated", "data"]
        rows = [
            [
                row["mode"],
                text.size(row["size_bytes"]),
                str(row["cores"]),
                str(row["runs"]),
                *(text.duration(row[f"{phase}_ns"]) for phase in MOVING),
                f"{row['least_ns'] / 1e9:.2f}-{row['most_ns'] / 1e9:.2f} s",
                "" if np.isnan(row["speedup"]) else f"{row['speedup']:.1f}x",
                *(rate(row, phase) for phase in MOVING),
                f"{row['cpu_s']:.1f} s",
                text.size(row["peak_bytes"]),
                text.size(row["accelerated_bytes"]),
                "verified" if row["verified"] else "discarded",
            ]
            for row in self.medians().to_dict("records")
        ]
        return TextTable(header, rows)

    def fits_table(self) -> TextTable:
        rows = [
            [
                f.mode,
                f.phase,
                str(f.cores),
                f"{f.fixed_s:.2f} s",
                text.rate(f.bytes_per_s),
                f"{f.worst_error:.0%}",
            ]
            for f in self.fits()
        ]
        return TextTable(
            ["mode", "phase", "cores", "fixed", "rate", "furthest from the line"], rows, 2
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "version": VERSION,
            "machine": {key: value for key, value in self.meta.items() if key in _MACHINE},
            "samples": [sample._asdict() for sample in self.samples],
            "fits": [fit._asdict() for fit in self.fits()],
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        if saved.get("version") != VERSION:
            raise Error(f"This ckptscope reads sweeps of version {VERSION} only. Upgrade it.")
        return cls(checked_meta(saved["machine"]), [Sample(**one) for one in saved["samples"]])
