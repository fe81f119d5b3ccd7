"""A capture as DataFrames: what `ckptscope.open` returns."""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from ckptscope.analysis import call_table, objects
from ckptscope.analysis.calls import phases_of
from ckptscope.analysis.histograms import histogram
from ckptscope.nvheaders import tables
from ckptscope.tracer.capture.reader import CaptureFile


def _frame(rows: list[tuple[Any, ...]], types: Mapping[str, str]) -> pd.DataFrame:
    """Built column by column: pandas would turn integers into floats beside a missing value."""
    columns = zip(*rows, strict=True) if rows else [()] * len(types)
    typed = zip(types.items(), columns, strict=True)
    return pd.DataFrame(
        {name: pd.Series(list(values), dtype=dtype or None) for (name, dtype), values in typed}
    )


class Capture:
    """Each table is made when it is first used. docs/captures.md lists the columns."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = CaptureFile(path)

    def __repr__(self) -> str:
        return f"ckptscope.open({str(self._file.path)!r})"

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
        """One row a call, with the columns that `export` writes."""
        types = {name: "int64" if kind is int else "" for name, kind in call_table.COLUMNS.items()}
        return _frame(list(call_table.rows(self._file)), types | {"bytes": "Int64"})

    @cached_property
    def phases(self) -> pd.DataFrame:
        """One row a phase. `result` is missing if the recording ended before the reply."""
        types = {"name": "", **dict.fromkeys(("pid", "start_ns", "duration_ns"), "int64")}
        types["result"] = "Int64"
        rows = [tuple(getattr(phase, name) for name in types) for phase in phases_of(self._file)]
        return _frame(rows, types)

    @cached_property
    def objects(self) -> pd.DataFrame:
        """One row for every object that there ever was, as `objects --all --json` has them."""
        history = objects.History(self._file)
        types = dict.fromkeys(objects.COLUMNS, "")
        types |= dict.fromkeys(("id", "pid", "client", "handle"), "int64")
        types |= dict.fromkeys(("parent", "bytes", "made_ns", "freed_ns", "replaces"), "Int64")
        return _frame([tuple(history.as_json(one).values()) for one in history.objects], types)

    def hist(self, by: str = "name") -> pd.DataFrame:
        """Count and time of each phase's ioctls, by `escape`, `control`, `class` or `name`."""
        return histogram(self._file, by)


def open(path: str | os.PathLike[str]) -> Capture:
    """Read a capture, whole or cut short. Raises `ckptscope.Error` if `path` is none."""
    return Capture(path)
