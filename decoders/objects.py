"""Rebuild the driver's objects from the calls that made, mapped and freed them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from ckptscope.decoders.call import DecodedCall
from ckptscope.decoders.ioctls import inner_fields
from ckptscope.decoders.names import Space, name_of
from ckptscope.decoders.sizes import heap_arm, memory_bytes
from ckptscope.nvheaders.table import Table
from ckptscope.tracer.capture.records import Flag

UNSEEN = "(made before the recording)"  # in place of a class
Fields = dict[str, Any]


class Moment(NamedTuple):
    ns: int
    phase: str


@dataclass(slots=True)
class ObjectMapping:
    space: str  # cpu or gpu
    address: int
    length: int
    mapped_ns: int
    unmapped_ns: int | None = None


@dataclass(eq=False, slots=True)
class Object:
    id: int  # handles are reused, so this is its place in the order of first appearance
    pid: int
    client: int
    handle: int
    parent: "Object | None"
    class_name: str
    size: int | None
    made: Moment | None
    freed: Moment | None = None
    freed_with_parent: bool = False
    mappings: list[ObjectMapping] = field(default_factory=list)
    children: dict[int, "Object"] = field(default_factory=dict)  # the live ones, by handle

    def alive_at(self, ns: int) -> bool:
        return (not self.made or self.made.ns <= ns) and not (self.freed and self.freed.ns <= ns)

    @property
    def gpu_address(self) -> int | None:
        return next((mapping.address for mapping in self.mappings if mapping.space == "gpu"), None)


class Event(NamedTuple):
    handler: Callable[["Event", Fields], None]
    args: Fields
    size: int | None
    ret: int


class Tree:
    """Takes, in order, the events of the calls that `names` lists."""

    def __init__(self, table: Table) -> None:
        self.objects: list[Object] = []
        self._table = table
        self._class_name = cache(partial(name_of, table, Space.CLASS))
        self._live: dict[tuple[int, int, int], Object] = {}
        self._mapped: dict[tuple[int, str], dict[int, ObjectMapping]] = {}
        self._pid, self._now = 0, Moment(0, "")
        self._handlers: dict[str, Callable[[Event, Fields], None]] = {
            "NV_ESC_RM_ALLOC": self._alloc,
            "NV_ESC_RM_ALLOC_MEMORY": self._alloc,
            "NV_ESC_RM_ALLOC_OBJECT": self._alloc,
            "NV_ESC_RM_VID_HEAP_CONTROL": self._heap,
            "NV_ESC_RM_DUP_OBJECT": self._duplicate,
            "NV_ESC_RM_FREE": self._free,
            "NV_ESC_RM_MAP_MEMORY_DMA": self._map_dma,
            "NV_ESC_RM_UNMAP_MEMORY_DMA": lambda _, a: self._unmap("gpu", a["dmaOffset"], 1),
            "UVM_MAP_EXTERNAL_ALLOCATION": lambda _, a: self._map("gpu", a["base"], a),
            "UVM_UNMAP_EXTERNAL": lambda _, a: self._unmap("gpu", a["base"], a["length"]),
            # From 590 on, UVM_FREE has no length.
            "UVM_FREE": lambda _, a: self._unmap("gpu", a["base"], a.get("length", 1)),
            "mmap": self._mmap,
            "munmap": lambda _, a: self._unmap("cpu", a["addr"], a["length"]),
        }
        self.names = list(self._handlers)
        self.undecoded = 0  # calls that may have changed the tree, in a way that is unknown

    def understand(self, call: DecodedCall) -> Event | None:
        """Return what the call does to a tree, whenever it is made. None: nothing."""
        handler = self._handlers.get(call.escape or call.name)
        if not handler or call.failed or call.record.flags & Flag.UNFINISHED.value:
            return None
        return Event(handler, inner_fields(call.args), memory_bytes(call), call.record.ret)

    def take(self, event: Event, pid: int, moment: Moment) -> None:
        self._pid, self._now = pid, moment
        try:
            event.handler(event, event.args)
        except KeyError:  # the argument stayed raw, or a table that the user added differs
            self.undecoded += 1

    def _add(self, client: int, handle: int, parent: Object | None, class_name: str) -> Object:
        made = None if class_name == UNSEEN else self._now
        new = Object(len(self.objects), self._pid, client, handle, parent, class_name, None, made)
        self.objects.append(new)
        self._live[self._pid, client, handle] = new
        if parent:
            parent.children[handle] = new
        return new

    def _find(self, client: int, handle: int, parent: int = 0) -> Object:
        if found := self._live.get((self._pid, client, handle)):
            return found
        above = parent if parent not in (0, handle) else client
        return self._add(
            client, handle, None if handle == client else self._find(client, above), UNSEEN
        )

    def _make(self, client: int, parent: int, handle: int, name: str, size: int | None) -> None:
        client = client or handle
        if earlier := self._live.get((self._pid, client, handle)):
            self._end(earlier)  # closing its descriptor frees a client without a call
        above = None if handle == client else self._find(client, parent or client)
        self._add(client, handle, above, name).size = size

    def _alloc(self, event: Event, args: Fields) -> None:
        name = self._class_name(args["hClass"])
        where = args["hRoot"], args["hObjectParent"], args["hObjectNew"]
        self._make(*where, name, event.size)

    def _heap(self, event: Event, args: Fields) -> None:
        function, arm = self._table.heap_functions.get(args["function"]), heap_arm(args)
        where = args["hRoot"], args["hObjectParent"]
        if function and function.name == "NVOS32_FUNCTION_FREE":
            self._end(self._find(args["hRoot"], arm["hMemory"], args["hObjectParent"]))
        elif function and function.name.startswith("NVOS32_FUNCTION_ALLOC_"):
            self._make(*where, arm["hMemory"], function.name, event.size)

    def _duplicate(self, _: Event, args: Fields) -> None:
        source = self._live.get((self._pid, args["hClientSrc"], args["hObjectSrc"]))
        known = source and source.class_name != UNSEEN
        name = source.class_name if source and known else "(duplicate of an unknown object)"
        size = source.size if source else None
        self._make(args["hClient"], args["hParent"], args["hObject"], name, size)

    def _free(self, _: Event, args: Fields) -> None:
        self._end(self._find(args["hRoot"], args["hObjectOld"], args["hObjectParent"]))

    def _end(self, top: Object) -> None:
        if top.parent:
            top.parent.children.pop(top.handle, None)
        ending = [top]
        while ending:
            gone = ending.pop()
            gone.freed, gone.freed_with_parent = self._now, gone is not top
            self._live.pop((gone.pid, gone.client, gone.handle), None)
            ending += gone.children.values()
            gone.children.clear()

    def _map(self, space: str, address: int, args: Fields) -> None:
        mapping = ObjectMapping(space, address, args["length"], self._now.ns)
        self._find(args["hClient"], args["hMemory"]).mappings.append(mapping)
        self._unmap(space, address, 1)
        self._mapped[self._pid, space][address] = mapping

    def _map_dma(self, _: Event, args: Fields) -> None:
        self._map("gpu", args["dmaOffset"], args)

    def _mmap(self, event: Event, args: Fields) -> None:
        self._unmap("cpu", event.ret, args["length"])  # libcuda unmaps by mapping over
        if "hMemory" in args:
            self._map("cpu", event.ret, args)

    def _unmap(self, space: str, address: int, length: int) -> None:
        """Ends the mappings that start in the range."""
        live = self._mapped.setdefault((self._pid, space), {})
        end = address + length
        if 0 < length <= 4096:
            starts = [address] if address in live else []
        elif length >> 12 > len(live):
            starts = [start for start in live if address <= start < end]
        else:
            starts = list(live.keys() & range(address, end, 4096))
        for start in starts:
            live.pop(start).unmapped_ns = self._now.ns
