"""Give running processes the accelerator."""

from collections.abc import Iterator, Sequence

from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.host.log import INFO, log
from ckptscope.checkpoint.shim import attach, orders, overview
from ckptscope.checkpoint.shim.options import Options
from ckptscope.errors import UsageError


def boost_each(pids: Sequence[int], options: Options) -> Iterator[overview.Status]:
    """Boost the processes in turn, after checking the options for all of them."""
    if options.direct:
        raise UsageError(
            "The direct path must see every allocation, so a running process cannot get it. "
            "Start the program with it."
        )
    for pid, settings in [(pid, options.settings(pid)) for pid in pids]:
        with holding([pid]):
            attach.ensure_shim(pid)
            attach.shim_status(pid, *orders.settings(settings))
            boosted = overview.read(pid)
        log(INFO, "Process %d has the accelerator", pid)
        yield boosted


def boost(pid: int, options: Options) -> overview.Status:
    """Load the shim into the process if it has none, replace its options, and return its status."""
    (boosted,) = boost_each([pid], options)
    return boosted
