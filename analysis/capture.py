"""A capture as DataFrames: what `ckptscope.open` returns."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ckptscope.analysis import call_table, objects
from ckptscope.analysis.distinct import paused_collector
from ckptscope.analysis.histograms import histogram, split_histogram
from ckptscope.analysis.outline import Outline
from ckptscope.analysis.selection import Chosen, Names, Numbers, Selection
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile


def _frame(rows: list[tuple[Any, ...]], types: Mapping[str, str]) -> pd.DataFrame:
    """Built column by column: pandas would turn integers into floats beside a missing value."""
    columns = zip(*rows, strict=True) if rows else [()] * len(types)
    typed = zip(types.items(), columns, strict=True)
    return pd.DataFrame(
        {name: pd.Series(list(values), dtype=dtype or None) for (name, dtype), values in typed}
    )


def _calls(capture: CaptureFile, outline: Outline) -> pd.DataFrame:
    """Fill each column in place, so that a million calls are never held twice."""
    count, kinds = sum(map(len, capture.row_blocks())), call_table.COLUMNS
    columns = {name: np.empty(count, np.int64 if kinds[name] is int else object) for name in kinds}
    absent = {name: np.empty(count, bool) for name in ("bytes", "cycle")}
    filled = 0
    for block in call_table.blocks(capture, Chosen(outline)):
        span = slice(filled, filled := filled + len(block["call"]))
        for name, values in block.items():
            if name in absent:
                absent[name][span] = pd.isna(values)
                values = np.where(absent[name][span], 0, values)
            columns[name][span] = values
    # From pandas 3 on, text has a type of its own. In this form of it, cells can share a string.
    strings = pd.Series([""]).dtype
    text = pd.StringDtype("python", np.nan) if isinstance(strings, pd.StringDtype) else object
    series = {}
    for name, kind in kinds.items():
        values = columns.pop(name)[:filled]  # damage may have ended the reading early
        if name in absent:
            series[name] = pd.Series(
                pd.arrays.IntegerArray(values, absent[name][:filled]), copy=False
            )
        else:
            series[name] = pd.Series(
                values, dtype=text if kind is str else values.dtype, copy=False
            )
    return pd.DataFrame(series, copy=False)


class Capture:
    """A capture's calls, phases and objects as DataFrames, each made when it is first used.

    Each has the columns `cycle`, `mode`, `phase` and `pid`. Cycles count from 1, and what lies
    outside them has no cycle and no mode. A `Capture` may stand for its path, as in `diff(a, b)`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = CaptureFile(path)

    def __repr__(self) -> str:
        return f"ckptscope.open({str(self._file.path)!r})"

    def __fspath__(self) -> str:
        return str(self._file.path)

    @cached_property
    def _outline(self) -> Outline:
        return Outline(self._file)

    @property
    def meta(self) -> dict[str, Any]:
        """The capture's description of itself: driver, GPU, command line and so on."""
        return dict(self._file.meta)

    @property
    def warnings(self) -> list[str]:
        """What is missing or approximate. Damage shows once a table has been read up to it."""
        driver = self._file.meta.get("driver")
        notice = tables.notice(driver, tables.select(driver))
        return [*self._file.warnings, *filter(None, [notice])]

    @cached_property
    def calls(self) -> pd.DataFrame:
        """One row a call, with the columns that `export` writes.

        `args`, `params` and `pointed` hold dicts, which equal calls share: copy one to change it.
        """
        with paused_collector():
            return _calls(self._file, self._outline)

    @cached_property
    def phases(self) -> pd.DataFrame:
        """One row a phase. `result` is missing if the recording ended before the reply."""
        types = {"name": "", **dict.fromkeys(("pid", "start_ns", "duration_ns"), "int64")}
        types |= {"result": "Int64", "cycle": "Int64", "mode": "", "phase": ""}
        rows = [
            (p.name, p.pid, p.start_ns, p.duration_ns, p.result, place.cycle, place.mode, p.name)
            for p, place in zip(self._outline.phases, self._outline.places, strict=True)
        ]
        return _frame(rows, types)

    @cached_property
    def objects(self) -> pd.DataFrame:
        """One row for every object that there ever was, as `objects --all --json` has them."""
        history = objects.History(self._file, self._outline)
        types = dict.fromkeys(objects.COLUMNS, "")
        types |= dict.fromkeys(("id", "pid", "client", "handle"), "int64")
        types |= dict.fromkeys(("parent", "bytes", "made_ns", "freed_ns", "replaces"), "Int64")
        types |= dict.fromkeys(("cycle", "freed_cycle"), "Int64")
        return _frame([tuple(history.as_json(one).values()) for one in history.objects], types)

    def hist(
        self,
        by: str = "name",
        *,
        cycle: Numbers = None,
        mode: Names = None,
        phase: Names = None,
        pid: Numbers = None,
        split: bool = False,
    ) -> pd.DataFrame:
        """Count and time each phase's ioctls, by `escape`, `control`, `class` or `name`.

        `cycle`, `mode`, `phase` and `pid` each take one value or several, and choose what is
        counted. Phases of one name are added together; with `split` they stay apart, and the
        columns `cycle`, `mode` and `pid` say which is which.
        """
        chosen = Chosen(self._outline, Selection.of(cycle, mode, phase, pid))
        return (split_histogram if split else histogram)(self._file, by, chosen)


def open(path: str | os.PathLike[str]) -> Capture:
    """Read a capture, whole or cut short. Raises `ckptscope.Error` if `path` is none."""
    return Capture(path)
