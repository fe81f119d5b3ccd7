"""Which allocation lies where in an image, worked out from a recorded restore.

A restore allocates in the order of the image, which packs the used part of each allocation end to
end, and copies each in whole chunks and then a remainder. Some allocations are not saved at all,
so a run of them counts only once a remainder, or the image's end, has come where it was due.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from ckptscope.analysis.breakdown import Breakdown, breakdowns
from ckptscope.analysis.calls import Filter, calls
from ckptscope.decoders.ioctls import inner_fields
from ckptscope.errors import Error
from ckptscope.image.base import Allocation
from ckptscope.image.bounds import PAGE
from ckptscope.tracer.capture.reader import CaptureFile

_MEMORY = {"NV01_MEMORY_LOCAL_USER": "device", "NV01_MEMORY_SYSTEM": "host"}
_MAP = "UVM_MAP_EXTERNAL_ALLOCATION"


def _made(capture: CaptureFile, restore: Breakdown) -> list[Allocation]:
    """Before the first copy, in order, each with its whole size and no offset yet."""
    made: dict[int, Allocation] = {}
    first_copy_ns = int(restore.copies["start_ns"][0])
    for call in calls(capture, Filter(phases=["restore"], names=[*_MEMORY, _MAP])):
        record, args = call.record, inner_fields(call.args)
        inside = restore.phase.start_ns <= record.start_ns < first_copy_ns
        if not inside or record.pid != restore.phase.pid or call.failed:
            continue
        if call.name == _MAP:
            if (handle := args.get("hMemory")) in made and not args["offset"]:
                made[handle] = made[handle]._replace(gpu_address=args["base"])
        else:
            size, handle = inner_fields(call.params).get("size", 0), args["hObjectNew"]
            made[handle] = Allocation(0, size, _MEMORY[call.name], handle, None)
    return list(made.values())


def place(made: Sequence[Allocation], copies: Sequence[int], chunk: int) -> Iterator[Allocation]:
    """`copies` are the lengths of the copies, which tile the image in this order."""
    unconfirmed: list[Allocation] = []
    offset = index = 0
    for allocation in made:
        length, last = 0, chunk
        while index < len(copies) and length < allocation.length and last == chunk:
            length, last, index = length + copies[index], copies[index], index + 1
        granule = chunk if allocation.memory == "device" else PAGE
        if not length or not 0 <= allocation.length - length < granule:
            return
        unconfirmed.append(allocation._replace(offset=offset, length=length))
        offset += length
        if last % chunk > PAGE or index == len(copies):
            yield from unconfirmed
            unconfirmed.clear()


def allocations(capture: CaptureFile, image_bytes: int) -> list[Allocation]:
    """By the capture's last restore of an image of that size."""
    restores = [
        found
        for found in breakdowns(capture)
        if found.phase.name == "restore" and found.phase.result == 0 and len(found.copies)
        if -(-found.staging_bytes // PAGE) == -(-image_bytes // PAGE)
    ]
    if not restores:
        raise Error(
            f"{capture.path} holds no restore, with its copies, of an image of {image_bytes} "
            "bytes. Record a cycle of this process with `ckptscope cycle --pid PID -o CAPTURE`."
        )
    copies = np.sort(restores[-1].copies, order="addr")
    ends = copies["addr"] + copies["length"]
    gaps = np.flatnonzero(copies["addr"][1:] != ends[:-1])
    lengths = copies["length"].tolist()
    chunk = max(set(lengths), key=lambda length: length * lengths.count(length))
    if len(gaps) or restores[-1].copied_bytes != restores[-1].staging_bytes:
        return []  # not the layout that we know
    return list(place(_made(capture, restores[-1]), lengths, chunk))
