"""Put the shim into a running process. Frida loads it, calls it once, and leaves."""

import json
import time
from contextlib import ExitStack
from typing import Any

from ckptscope.checkpoint.coordination.hold import holding
from ckptscope.checkpoint.driver import backends, service
from ckptscope.checkpoint.errors import Refused, Unreachable
from ckptscope.checkpoint.host import procfs, target_files
from ckptscope.checkpoint.shim import channel, preload
from ckptscope.checkpoint.shim.orders import Order
from ckptscope.checkpoint.shim.status import ShimStatus
from ckptscope.errors import Error
from ckptscope.interrupts import Deferred

_LEAVE_S = 10.0
_SCRIPT = """
rpc.exports.attach = () => {
    const entry = Module.load(%s).getExportByName("ckptscope_attach");
    return new NativeFunction(entry, "int", ["int"])(0);
};
"""


def cuda_processes(pid: int, tree: bool) -> list[int]:
    """Return the process, or with `tree` every CUDA process among it and its descendants."""
    pids = service.members([pid], tree)
    for member in pids:
        service.service_thread(member)  # says why not
    return pids


def check_pipe_is_used(pid: int) -> None:
    """Raise an error unless the process's shim, if it has one, can be given orders."""
    if (backends.requested(None) or backends.choose(pid)) != "pipe":
        raise Refused(
            "The shim takes its orders over the service pipe, which is not in use for process "
            f"{pid}: its driver is not known to speak our protocol, or CKPTSCOPE_BACKEND says so. "
            "`ckptscope protocol check` verifies a new driver."
        )


def find_shim(pid: int, *orders: Order) -> ShimStatus | None:
    """Give the orders and return the shim's status, or None if the process has no shim."""
    check_pipe_is_used(pid)
    return channel.ask(pid, *orders)


def _frida() -> Any:
    try:
        import frida
    except ImportError:
        raise Error(
            "This process does not have the shim, and attaching needs Frida. Start the program "
            "with `ckptscope run`, or in ckptscope's checkout run: pip install '.[attach]'"
        ) from None
    return frida


def _library_for(pid: int, stack: ExitStack) -> str:
    for mapping in procfs.mappings(pid):
        if mapping.path.endswith(channel.LIBRARY):  # preloaded, but behind another library
            return mapping.path
    if target_files.sees_our_files(pid):
        return str(preload.library())
    # The copy stays: CRIU needs the file behind every mapping.
    files = {channel.LIBRARY: preload.library().read_bytes()}
    return f"{target_files.new_folder(pid, files, stack, executable=True).theirs}/{channel.LIBRARY}"


def _frida_is_inside(pid: int, threads_before: set[int]) -> bool:
    new = set(procfs.numbered(f"/proc/{pid}/task")) - threads_before
    names = (procfs.read(f"/proc/{pid}/task/{tid}/comm") for tid in new)
    return any("frida-agent" in mapping.path for mapping in procfs.mappings(pid)) or any(
        name.startswith(("gum-", "gmain", "gdbus", "pool-", "frida")) for name in names
    )


def _inject(pid: int) -> None:
    frida = _frida()
    threads = set(procfs.numbered(f"/proc/{pid}/task"))
    with Deferred(), ExitStack() as stack:
        source = _SCRIPT % json.dumps(_library_for(pid, stack))
        try:
            session = frida.attach(pid)
            try:
                script = session.create_script(source)
                script.load()
                script.exports_sync.attach()
            finally:
                session.detach()
        except Exception as error:  # Frida's errors have no common base
            raise Unreachable(
                f"Cannot attach to process {pid}: {str(error).splitlines()[0]}. Attaching needs "
                "ptrace: run as root with CAP_SYS_PTRACE, with no debugger on the process. "
                "Or start the program with `ckptscope run`."
            ) from None
    deadline = time.monotonic() + _LEAVE_S  # detach returns before Frida's threads are gone
    while _frida_is_inside(pid, threads):
        if time.monotonic() > deadline:
            raise Error(
                f"The shim is in process {pid}, but Frida has not left it. "
                "Close any other Frida client before you dump the process with CRIU."
            )
        time.sleep(0.01)


def ensure_shim(pid: int) -> ShimStatus:
    """Load the shim if the process has none, and return its status.

    A shim that arrives this way does nothing until it is told to.
    """
    with holding([pid]):  # two injections at once crash the process
        if status := find_shim(pid):
            return status
        _inject(pid)
        return shim_status(pid)


def shim_status(pid: int, *orders: Order) -> ShimStatus:
    """Give the orders and return the status of a shim that must be there."""
    if status := find_shim(pid, *orders):
        return status
    raise Error(
        f"The shim in process {pid} does not answer: its libcuda is not one that we can hook. "
        "`ckptscope protocol check` says more."
    )
