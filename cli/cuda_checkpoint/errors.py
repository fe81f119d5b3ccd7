"""Failures in the words of NVIDIA's utility, which scripts match."""

from ckptscope.checkpoint.driver import results
from ckptscope.checkpoint.errors import DriverError, NoProcess, NotCuda, Refused
from ckptscope.cli._output import note
from ckptscope.errors import UsageError

_OPENINGS = {
    "get-state": "Error getting process state for process ID",
    "toggle": "Error toggling CUDA in process ID",
}


def _result(error: Exception) -> int:
    if isinstance(error, DriverError):
        return error.result
    if isinstance(error, NotCuda):
        return results.NOT_INITIALIZED
    return results.OPERATING_SYSTEM


def complain(operation: str, pid: int, error: Exception, usage: str) -> None:
    opening = f"{_OPENINGS.get(operation, f'Could not {operation} on process ID')} {pid}"
    if isinstance(error, UsageError):
        note(f"{error}\n\n{usage}")
    elif operation == "get-restore-tid":
        note(f"Could not find restore thread for process ID {pid}")
    elif not operation or (isinstance(error, Refused) and not isinstance(error, DriverError)):
        # The driver was not asked. The cause comes first: CRIU logs only 127 bytes.
        can_force = isinstance(error, Refused) and "force" in error.options
        note(f"{error} CKPTSCOPE_FORCE=1 skips this check." if can_force else str(error))
    else:
        meaning = results.MEANINGS.get(number := _result(error))
        note(f'{opening}: "{meaning.text if meaning else f"error {number}"}"')
        if not isinstance(error, DriverError | NoProcess | NotCuda):
            note(str(error))
