"""How much GPU memory a process holds, and so needs to be restored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ckptscope.checkpoint.admission import visibility
from ckptscope.checkpoint.coordination import ledger
from ckptscope.checkpoint.driver import service
from ckptscope.checkpoint.driver.client import Client, Identity
from ckptscope.checkpoint.host import nvml, procfs
from ckptscope.checkpoint.host.cheap_typing import NamedTuple
from ckptscope.checkpoint.shim import channel
from ckptscope.errors import UsageError
from ckptscope.text import MIB

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.checkpoint.shim.status import ShimStatus

_HOST_PID_NAMESPACE = 0xEFFFFFFC
_LEAST_IMAGE = 64 * MIB  # a context alone takes more
_DRIFT = 16 * MIB  # its threads still run, and their small mappings merge with the image
_MAP_KEY, _TREE_KEY = "detour", "fellows"  # as version 2 of the ledger spells them


class Circumstances(NamedTuple):
    """What the record of a suspended process says besides its size."""

    applied_map: Mapping[bytes, bytes]  # the device map of a resume that then failed
    tree: Sequence[Identity]  # the processes that were suspended with it


class Need(NamedTuple):
    """Keyed by GPU UUID. An estimate charges the whole image to each GPU that may be the one."""

    held: dict[str, int]
    spare: dict[str, int]  # what was free beside it when it was checkpointed
    estimated: bool
    loose: bool = False  # it may be far too high
    parked: bool = False  # its context is on the GPU, and only its memory must come back
    empty: bool = False  # it is known to have had no context


def held(pid: int, gpus: Sequence[nvml.Gpu]) -> dict[str, int]:
    return {gpu.uuid: gpu.used_by[pid] for gpu in gpus if pid in gpu.used_by}


def _spans(pid: int) -> list[int]:
    """Sizes of what could be the image: anonymous memory, a spill file, or both side by side."""
    sizes: list[int] = []
    last = None
    for mapping in procfs.mappings(pid):
        is_file = bool(mapping.path)
        if mapping.permissions != ("rw-s" if is_file else "rw-p") or mapping.path[:5] == "/dev/":
            continue
        joins = last and last.end == mapping.start and (is_file or last.path)
        sizes.append(mapping.end - mapping.start + (sizes.pop() if joins else 0))
        last = mapping
    return sorted(sizes)


def _outline(pid: int, used: dict[str, int]) -> list[int]:
    """This changes if somebody else restores the process and checkpoints it at another size."""
    least = sum(used.values()) // 2 or _LEAST_IMAGE
    return [size for size in _spans(pid) if size >= least]


def _knows_our_pids(gpus: Sequence[nvml.Gpu]) -> bool:
    """In a container NVML may give the host's pids, which then are of no CUDA process here."""
    listed = [pid for gpu in gpus for pid in gpu.used_by]
    return bool(listed) and all(map(service.find_service_thread, listed))


def record(client: Client, before: Sequence[nvml.Gpu], circumstances: Circumstances) -> None:
    """Call this after a checkpoint, with the GPUs as they were while the process was locked."""
    used = held(client.pid, before)
    left = [*used]
    is_empty = not used and _knows_our_pids(before)  # it has no context
    if before and not is_empty and not (used and procfs.pid_namespace() == _HOST_PID_NAMESPACE):
        # NVML may be giving the host's pids, and then ours is missing or is somebody else's.
        after = nvml.gpus()
        if not used or held(client.pid, after):
            was = {gpu.uuid: gpu.free_bytes or 0 for gpu in before}
            used, left = {}, [g.uuid for g in after if (g.free_bytes or 0) > was.get(g.uuid, 0)]
    spare = {gpu.uuid: gpu.free_bytes or 0 for gpu in before if gpu.uuid in left}
    outline = _outline(client.pid, used) if used or is_empty else []
    found = {"held": used, "spare": spare, "outline": outline, "empty": is_empty}
    applied = {old.hex(): new.hex() for old, new in circumstances.applied_map.items()}
    ledger.remember(client, {**found, _MAP_KEY: applied, _TREE_KEY: circumstances.tree})


def tree_of(client: Client) -> list[Client]:
    """Return the processes of the tree that this one was suspended with."""
    with suppress(KeyError, TypeError, UsageError):
        return [Client.identified(*each) for each in (ledger.recall(client) or {})[_TREE_KEY]]
    return []


def map_for(client: Client, pairs: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
    """Return the device map that takes this process to where `pairs` takes the rest of its job.

    They differ for a process that a failed resume has moved already.
    """
    applied = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        recorded = (ledger.recall(client) or {})[_MAP_KEY]
        applied = {bytes.fromhex(old): bytes.fromhex(new) for old, new in recorded.items()}
    if not applied:
        return dict(pairs)
    own = {now: pairs.get(first, pairs.get(now, first)) for first, now in applied.items()}
    return own if any(old != new for old, new in own.items()) else {}


def _recorded(client: Client) -> Need | None:
    """Return what our own checkpoint recorded, if nobody has made another since."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        found = ledger.recall(client) or {}
        held, spare = ({k: int(v) for k, v in found[key].items()} for key in ("held", "spare"))
        is_empty = bool(found.get("empty"))
        outline = _outline(client.pid, held) if held or is_empty else []
        sizes = zip(found["outline"], outline, strict=True)
        if all(abs(then - now) <= _DRIFT for then, now in sizes):
            return Need(held, spare, estimated=False, empty=is_empty)
    return None


def of(client: Client, gpus: Sequence[nvml.Gpu]) -> Need:
    """Return what a checkpointed or parked process needs."""
    return judge(client, channel.ask_by(client), gpus)


def judge(client: Client, shim: ShimStatus | None, gpus: Sequence[nvml.Gpu]) -> Need:
    """Return the same as `of`, from a status that has been fetched already."""
    away = shim.direct.away if shim else {}
    if shim and shim.direct.parked:
        return Need(away, {}, estimated=False, parked=True)
    if shim and shim.guard.empty:
        return Need({}, {}, estimated=False, empty=True)
    seen = shim.guard.needs if shim else {}  # by the shim, at the last checkpoint, whoever made it
    recorded = _recorded(client)
    if (
        recorded
        and (recorded.held or recorded.empty)
        and not away
        and (not seen or seen.keys() == recorded.held.keys())
    ):
        return recorded
    if shim and seen and not shim.guard.estimated:
        held = {uuid: use.held_bytes for uuid, use in seen.items()}
        return Need(held, {uuid: use.free_bytes for uuid, use in seen.items()}, estimated=False)
    known = [*seen] or [*away] or (recorded and [*recorded.spare])
    candidates = known or visibility.candidates(client.pid, gpus)
    exact = shim.staging_bytes if shim else 0
    image = exact or max(_spans(client.pid), default=0)
    held = {uuid: image + away.get(uuid, 0) for uuid in candidates}
    return Need(held, {}, estimated=True, loose=not exact or len(candidates) > 1)
