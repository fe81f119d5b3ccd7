"""Name ioctls from their rows alone: the path, the request and the first words of the argument."""

import re
from collections.abc import Sequence
from enum import IntEnum

import numpy as np
import numpy.typing as npt

from ckptscope.errors import UsageError
from ckptscope.nvheaders.table import Table
from ckptscope.tracer.capture.records import Flag, Kind, Rows

GROUPINGS = ("escape", "control", "class", "name")
RM_MAGIC = ord("F")
CONTROL, ALLOC, XFER = 0x2A, 0x2B, 211  # these escapes have never moved
CONTROL_WORD, CLASS_WORD = 2, 3  # within NVOS54, and within NVOS21 and NVOS64
_RM_DEVICE = re.compile(r"nvidia(ctl|[0-9]+)")

Keys = npt.NDArray[np.int64]


class Space(IntEnum):
    """What a number names. A key is `space << 32 | number`; key 0 is no name."""

    ESCAPE = 1
    CONTROL = 2
    CLASS = 3
    UVM = 4
    FOREIGN = 5  # a request to some other device


def device_space(path: str) -> Space:
    """UVM's requests collide with RM's escapes, so only the device tells them apart."""
    name = path.removesuffix(" (deleted)").rpartition("/")[2]
    if name in ("nvidia-uvm", "nvidia-uvm-tools"):
        return Space.UVM
    return Space.ESCAPE if _RM_DEVICE.fullmatch(name) else Space.FOREIGN


def is_private(control: int) -> bool:
    """Whether NVIDIA passes the control to its firmware without publishing a definition."""
    return bool(control & 0x8000) or control >> 16 in (0x2081, 0x2082)


def name_of(table: Table, space: int, number: int) -> str:
    """As the headers spell it, or the number and a label that says it is unknown."""
    if space == Space.ESCAPE:
        escape = table.escapes.get(number)
        return escape.name if escape else f"escape {number:#x} (unknown)"
    if space == Space.CONTROL:
        label = "no public definition" if is_private(number) else "unknown"
        entry = table.controls.get(number)
        return entry.name if entry else f"control {number:#010x} ({label})"
    if space == Space.CLASS:
        entry = table.classes.get(number)
        return entry.name if entry else f"class {number:#06x} (unknown)"
    if space == Space.UVM:
        entry = table.uvm.get(number)
        return entry.name if entry else f"UVM command {number:#x} (unknown)"
    return f"ioctl {number:#x} (unknown)"


class Namer:
    """Names the rows of one capture, a block at a time."""

    def __init__(self, table: Table, paths: Sequence[str]) -> None:
        self.table = table
        self._spaces = np.array([device_space(path) for path in paths], np.int64)

    def keys(self, rows: Rows, by: str = "name") -> Keys:
        """A key for each row; 0 where it is no ioctl, or not the control or class asked for."""
        if by not in GROUPINGS:
            raise UsageError(f"Cannot group by {by!r}. Choose one of {', '.join(GROUPINGS)}.")
        space, request = self._spaces[rows["path"]], rows["request"].astype(np.int64)
        head = rows["head"].astype(np.int64)
        space[(space == Space.ESCAPE) & (request >> 8 & 0xFF != RM_MAGIC)] = Space.FOREIGN
        rm = space == Space.ESCAPE
        escape = np.where(rm, request & 0xFF, request)
        # Without its argument a call has a head of zeros, which would read as class or control 0.
        lost = (rows["flags"] & Flag.UNREADABLE.value != 0) & ~head.any(axis=1)
        whole = rm & (request >> 16 & 0x3FFF >= 16) & (rows["size"] >= 24) & ~lost
        if by in ("escape", "name"):
            keys = space << 32 | np.where(whole & (escape == XFER), head[:, 0], escape)
        else:
            keys = np.zeros(len(rows), np.int64)
        if by in ("control", "name"):
            control = Space.CONTROL << 32 | head[:, CONTROL_WORD]
            keys = np.where(whole & (escape == CONTROL), control, keys)
        if by in ("class", "name"):
            allocated = Space.CLASS << 32 | head[:, CLASS_WORD]
            keys = np.where(whole & (escape == ALLOC), allocated, keys)
        return np.where(rows["kind"] == Kind.IOCTL, keys, 0)

    def name(self, key: int) -> str:
        return name_of(self.table, key >> 32, key & 0xFFFFFFFF) if key else ""

    def names(self, rows: Rows, by: str = "name") -> npt.NDArray[np.object_]:
        """A name for each row; empty where `keys` gives 0."""
        keys, inverse = np.unique(self.keys(rows, by), return_inverse=True)
        return np.array([self.name(key) for key in keys.tolist()], object)[inverse]
