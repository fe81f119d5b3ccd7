"""A comparison as JSON."""

from typing import Any

from ckptscope.analysis.breakdown import MOVING, Breakdown
from ckptscope.analysis.cycles import Comparison, Cycle
from ckptscope.analysis.secrets import without_arguments


def _phase(found: Breakdown) -> dict[str, Any]:
    direct = {f"{name}_bytes": count for name, count in found.direct._asdict().items()}
    return {
        "result": found.phase.result,
        "duration_ns": found.phase.duration_ns,
        "parts_ns": found.parts_ns,
        "ioctls": found.ioctl_count,
        "copied_bytes": found.copied_bytes,
        "accelerated_bytes": found.accelerated_bytes,
        "direct": direct if len(found.steps) else None,
    }


def _cycle(cycle: Cycle) -> dict[str, Any]:
    def phases(of: Cycle) -> dict[str, Any]:
        times = {name: _phase(found) for name, found in of.phases.items()}
        return {"size_bytes": of.size_bytes, "phases": times}

    return {
        "cycle": cycle.number,
        "mode": cycle.mode,
        "verified": cycle.verified,
        "pids": list(cycle.ranks),
        **phases(cycle),
        "ranks": [
            {"pid": pid, **phases(cycle.of_rank(pid))}
            for pid in cycle.ranks
            if len(cycle.ranks) > 1
        ],
    }


def as_json(found: Comparison) -> dict[str, Any]:
    ceilings = found.meta.get("ceilings")
    wrong = [f"The data was wrong after cycle {number}." for number in found.wrong]
    return {
        "gpu": found.meta.get("gpu"),
        "driver": found.meta.get("driver"),
        "libcuda": found.meta.get("libcuda"),
        "dropped": found.meta.get("dropped"),
        "ceilings": ceilings and {f"{key}_bytes_per_s": rate for key, rate in ceilings.items()},
        "modes": {
            name: {
                "runs": len(mode.cycles),
                "median_cycle": mode.typical.number,
                **{f"{phase}_ns": round(mode.phase_ns(phase)) for phase in MOVING},
                "total_ns": round(mode.median_ns),
                "speedup": found.speedup(mode),
                "verified": mode.verified,
            }
            for name, mode in found.modes.items()
        },
        "cycles": list(map(_cycle, found.cycles)),
        "warnings": wrong + [without_arguments(each, found.meta) for each in found.warnings],
    }
