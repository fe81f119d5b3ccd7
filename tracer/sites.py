"""Call sites: unwind what the shim kept of a stack, and name the return addresses."""

import mmap
import os
import struct
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ckptscope.tracer.capture.meta import Module, TracedProcess
from ckptscope.tracer.capture.records import Record, Tag

if TYPE_CHECKING:
    from ckptscope.tracer.elf import Instruction, ModuleFile, UnwindRule

CALLER = struct.Struct("<3Q")  # return address, stack pointer, frame pointer
STACK_WORD = struct.Struct("<2Q")  # address, value
ADDRESS = struct.Struct("<Q")
MAX_FRAMES = 64
T = TypeVar("T")


class CallSite(NamedTuple):
    module: str | None  # None: no known module holds the address, which `offset` then is
    build_id: str | None
    offset: int  # of the return address
    function: str | None  # with the distance from its start


def _whole(layout: struct.Struct, data: bytes) -> list[tuple[int, ...]]:
    return list(layout.iter_unpack(data[: len(data) - len(data) % layout.size]))


def _matching(path: str, build_id: str) -> "ModuleFile | None":
    from ckptscope.tracer.elf import ModuleFile

    # The path comes from a capture, so the file may be anything, and pyelftools raises anything.
    with suppress(Exception):
        if build_id and os.path.isfile(path):
            with open(path, "rb") as stream:
                file = ModuleFile(mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ))
            return file if file.build_id() == build_id else None
    return None


class Sites:
    """Modules are read from their recorded paths, and only if their build ids still match."""

    def __init__(self, processes: Sequence[TracedProcess]) -> None:
        self._processes = processes
        self._files: dict[tuple[str, str], ModuleFile | None] = {}
        self._rule = cache(self._find_rule)
        self.site = cache(self._find_site)
        self.instructions = cache(self._find_instructions)

    @property
    def unusable(self) -> list[str]:
        """The modules that were needed, and are missing or have changed."""
        return [path for (path, _), file in self._files.items() if not file]

    def _module(self, pid: int, address: int) -> Module | None:
        modules = (m for p in self._processes if p["pid"] == pid for m in p["modules"])
        return next((m for m in modules if m["start"] <= address < m["end"]), None)

    def _ask(self, pid: int, address: int, ask: "Callable[[ModuleFile, int], T]") -> T | None:
        if not (module := self._module(pid, address)):
            return None
        path, build_id = key = module["path"], module["build_id"]
        if key not in self._files:  # a container's files are reached through its process
            inside = f"/proc/{pid}/root/{path}"
            self._files[key] = _matching(path, build_id) or _matching(inside, build_id)
        if file := self._files[key]:
            with suppress(Exception):
                return ask(file, address - module["base"])
        return None

    def _find_rule(self, pid: int, address: int) -> "UnwindRule | None":
        return self._ask(pid, address, lambda file, offset: file.rule(offset - 1))

    def _find_site(self, pid: int, address: int) -> CallSite:
        if not (module := self._module(pid, address)):
            return CallSite(None, None, address, None)
        offset = address - module["base"]
        function = self._ask(pid, address, lambda file, offset: file.function(offset - 1))
        name = f"{function[0]}+{offset - function[1]:#x}" if function else None
        return CallSite(module["path"], module["build_id"], offset, name)

    def _find_instructions(self, pid: int, address: int) -> "list[Instruction]":
        return self._ask(pid, address, lambda file, offset: file.instructions(offset)) or []

    def unwind(self, pid: int, stack: bytes) -> list[int] | None:
        """Return addresses, innermost first. None: the first one's module cannot be read."""
        if len(stack) < CALLER.size:
            return None
        address, sp, fp = CALLER.unpack_from(stack)
        if not self._rule(pid, address):
            return None
        words = {word[0]: word[1] for word in _whole(STACK_WORD, stack[CALLER.size :])}
        found = [address]
        while len(found) < MAX_FRAMES and (rule := self._rule(pid, found[-1])):
            cfa = (fp if rule.cfa_from_fp else sp) + rule.cfa_offset
            if cfa <= sp or cfa + rule.return_at not in words:
                break
            found.append(words[cfa + rule.return_at])
            sp, fp = cfa, fp if rule.fp_at is None else words.get(cfa + rule.fp_at, 0)
        return found

    def addresses(self, record: Record) -> list[int]:
        """The return addresses of a call; none if it was recorded without its stack."""
        if callers := record.parts.get(Tag.CALLERS):
            return [address for (address,) in _whole(ADDRESS, callers[: MAX_FRAMES * ADDRESS.size])]
        stack = record.parts.get(Tag.STACK, b"")
        return self.unwind(record.pid, stack) or [first[0] for first in _whole(CALLER, stack)[:1]]
