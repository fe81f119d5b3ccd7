"""See, drive and speed up NVIDIA's CUDA checkpoint and restore.

The names in `__all__` are the Python API. Everything in the subpackages is internal.
"""

__all__ = [
    "Capture",
    "DriverError",
    "Error",
    "Job",
    "Process",
    "Refused",
    "Unreachable",
    "launch",
    "open",
]

# Each name is imported on first use, so that a state query starts in milliseconds.
_HOMES = {
    "Capture": "analysis.capture",
    "DriverError": "checkpoint.errors",
    "Error": "errors",
    "Job": "checkpoint.job",
    "Process": "checkpoint.process",
    "Refused": "checkpoint.errors",
    "Unreachable": "checkpoint.errors",
    "launch": "checkpoint.accelerator.launching",
    "open": "analysis.capture",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.analysis.capture import Capture, open
    from ckptscope.checkpoint.accelerator.launching import launch
    from ckptscope.checkpoint.errors import DriverError, Refused, Unreachable
    from ckptscope.checkpoint.job import Job
    from ckptscope.checkpoint.process import Process
    from ckptscope.errors import Error
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
