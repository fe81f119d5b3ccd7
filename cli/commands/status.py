"""Say whether a process's last checkpoint or restore was accelerated, and if not, why.

It also shows what the direct path moved and skipped, what the guard knows, and a recording in
progress. With --tree, --json prints an array.

Example: ckptscope status --pid 4121
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from ckptscope.checkpoint.shim import overview
from ckptscope.checkpoint.shim.status import DirectOutcome
from ckptscope.cli import _arguments
from ckptscope.cli._output import print_json
from ckptscope.text import duration, printable, size


def configure(parser: ArgumentParser) -> None:
    _arguments.add_pid(parser)
    _arguments.add_tree(parser)
    _arguments.add_json(parser)


def _staging(found: overview.Status) -> Iterator[str]:
    direct_phases = found.direct.phases if found.direct else {}
    shared = [name for name, phase in direct_phases.items() if not phase.why_not]
    for name, phase in found.phases.items():
        subject = f"The rest of its last {name}" if name in shared else f"Its last {name}"
        if phase.why_not:
            yield f"{subject} was not accelerated: {phase.why_not}."
        else:
            yield (
                f"{subject} was accelerated: {size(phase.accelerated_bytes)} of "
                f"{size(phase.copied_bytes)}, {phase.threads} threads, "
                f"{phase.copy_routine}{', kept buffer' if phase.reused_buffer else ''}."
            )
        if phase.spilled_bytes:
            yield f"{size(phase.spilled_bytes)} of it went to a spill file."
        if phase.why_not_spilled:
            yield f"It was not spilled: {phase.why_not_spilled}."
    if found.why_not not in (None, *(phase.why_not for phase in found.phases.values())):
        yield f"Nothing was accelerated: {found.why_not}."
    if found.kept_bytes:
        yield f"It keeps a buffer of {size(found.kept_bytes)}."
    if found.huge_pages_disabled:
        yield "It inherited PR_SET_THP_DISABLE, so its buffer is slower to map."


def _direct_phase(name: str, phase: DirectOutcome) -> str:
    if phase.why_not:
        return f"Its last {name} did not take the direct path: {phase.why_not}."
    shares = {
        "zeros": phase.zero_bytes,
        "dropped": phase.dropped_bytes,
        "unchanged": phase.unchanged_bytes,
        "packed": phase.packed_bytes,
    }
    detail = ", ".join(f"{size(amount)} {word}" for word, amount in shares.items() if amount)
    return (
        f"Its last {name} took the direct path for {size(phase.total_bytes)} and moved "
        f"{size(phase.moved_bytes)} in {duration(phase.duration_ns)}"
        f"{f': {detail}' if detail else ''}."
    )


def _direct(direct: overview.Direct) -> Iterator[str]:
    if direct.why_not or not direct.enabled:
        yield f"The direct path stands aside: {direct.why_not or 'it is switched off'}."
    else:
        yield f"The direct path can move {size(direct.tracked_bytes)} of its GPU memory."
    if direct.away_bytes:
        context = ", and it keeps its context" if direct.parked else ""
        yield f"{size(direct.away_bytes)} is off the GPU{context}."
    if direct.host_bytes:
        yield f"The copy takes {size(direct.host_bytes)} of host memory."
    if direct.refused_call:
        yield f"A call failed because of the direct path: {direct.refused_call}."
    for name, phase in direct.phases.items():
        yield _direct_phase(name, phase)


def _store(store: overview.Stored) -> Iterator[str]:
    yield f"Its {'image is in' if store.holds_image else 'images go to'} the store {store.folder}."
    if store.written_bytes or store.found_bytes:
        yield (
            f"Its last image added {size(store.written_bytes)} to the store, which had "
            f"{size(store.found_bytes)} of it already."
        )
    if store.why_not:
        yield f"The store failed: {store.why_not}."


def _guard(guard: overview.Guard) -> Iterator[str]:
    if guard.ruined:
        yield "The driver ran out of GPU memory while restoring it, and will not try again."
    if guard.on and guard.why_not:
        yield f"The guard stands aside: {guard.why_not}."
    else:
        yield f"The guard against restores that cannot fit is {'on' if guard.on else 'off'}."
    for uuid, needed in guard.needs.items():
        yield f"A restore needs {'about ' if guard.estimated else ''}{size(needed)} on {uuid}."
    if short := guard.shortfall:
        yield (
            f"Its last restore was turned back: it needed {size(short.needed_bytes)} on "
            f"{short.uuid}, and {size(short.free_bytes)} was free."
        )


def _sharing(sharing: overview.Sharing) -> Iterator[str]:
    if sharing.exported_bytes or sharing.imported_bytes:
        peers = ", ".join(map(str, sharing.peers)) or "none so far"
        yield (
            f"It has exported {size(sharing.exported_bytes)} and imported "
            f"{size(sharing.imported_bytes)}. Its peers: {peers}."
        )
    if sharing.lost_bytes:
        yield f"It has lost {size(sharing.lost_bytes)}, whose owner ended while it was suspended."
    if sharing.obstacle:
        yield f"It cannot be checkpointed: {sharing.obstacle}."
    elif sharing.why_not:
        yield f"Its shared memory held up its last step: {sharing.why_not}."
    if sharing.duration_ns:
        yield f"Sharing added {duration(sharing.duration_ns)} to its last cycle."


def _lines(found: overview.Status) -> Iterator[str]:
    yield f"Process {found.pid} is {found.state}."
    if found.busy:
        yield "There is more to say once the driver has finished this step."
        return
    if found.direct:
        yield from _direct(found.direct)
    if found.sharing:
        yield from _sharing(found.sharing)
    yield from _staging(found)
    if found.store:
        yield from _store(found.store)
    if found.guard:
        yield from _guard(found.guard)
    if found.recording:
        yield f"It is being recorded into {found.recording}."


def run(args: Namespace) -> None:
    found = overview.read_tree(args.pid) if args.tree else [overview.read(args.pid)]
    if args.json:
        print_json([each.as_json() for each in found] if args.tree else found[0].as_json())
    else:
        print("\n\n".join("\n".join(map(printable, _lines(each))) for each in found))
