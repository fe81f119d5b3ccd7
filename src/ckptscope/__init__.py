"""See, drive and speed up NVIDIA's CUDA checkpoint and restore.

The names in `__all__` are the Python API, with those of `ckptscope.cluster`, which needs Ray.
Every other module is internal.
"""

__all__ = [
    "Busy",
    "Cancelled",
    "Capture",
    "Diff",
    "DriverError",
    "Error",
    "Explanation",
    "Finding",
    "Image",
    "Job",
    "Level",
    "MemberResult",
    "NoProcess",
    "NoRoom",
    "Prepared",
    "Process",
    "ProcessInfo",
    "Refused",
    "Report",
    "Result",
    "Ruined",
    "State",
    "Status",
    "Store",
    "Trace",
    "Unreachable",
    "UsageError",
    "diff",
    "doctor",
    "explain",
    "launch",
    "open",
    "open_image",
    "processes",
    "report",
    "trace",
    "tracing",
]

# Each name is imported on first use, so that a state query starts in milliseconds.
_HOMES = {
    "Busy": "checkpoint.errors",
    "Cancelled": "checkpoint.errors",
    "Capture": "analysis.capture",
    "Diff": "analysis.diff.comparison",
    "DriverError": "checkpoint.errors",
    "Error": "errors",
    "Explanation": "analysis.explain.explanation",
    "Finding": "checkpoint.doctor.finding",
    "Image": "image.opening",
    "Job": "checkpoint.job",
    "Level": "checkpoint.doctor.finding",
    "MemberResult": "checkpoint.transition.result",
    "NoProcess": "checkpoint.errors",
    "NoRoom": "checkpoint.errors",
    "Prepared": "checkpoint.shim.prepare",
    "Process": "checkpoint.process",
    "ProcessInfo": "checkpoint.listing",
    "Refused": "checkpoint.errors",
    "Report": "analysis.report.reports",
    "Result": "checkpoint.transition.result",
    "Ruined": "checkpoint.errors",
    "State": "checkpoint.driver.state",
    "Status": "checkpoint.shim.overview",
    "Store": "snapshots.store",
    "Trace": "tracer.tracing",
    "Unreachable": "checkpoint.errors",
    "UsageError": "errors",
    "diff": "analysis.diff.comparison",
    "doctor": "checkpoint.doctor.examination",
    "explain": "analysis.explain.explanation",
    "launch": "checkpoint.shim.launching",
    "open": "analysis.capture",
    "open_image": "image.opening",
    "processes": "checkpoint.listing",
    "report": "analysis.report.reports",
    "trace": "tracer.tracing",
    "tracing": "tracer.tracing",
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ckptscope.analysis.capture import Capture, open
    from ckptscope.analysis.diff.comparison import Diff, diff
    from ckptscope.analysis.explain.explanation import Explanation, explain
    from ckptscope.analysis.report.reports import Report, report
    from ckptscope.checkpoint.doctor.examination import doctor
    from ckptscope.checkpoint.doctor.finding import Finding, Level
    from ckptscope.checkpoint.driver.state import State
    from ckptscope.checkpoint.errors import (
        Busy,
        Cancelled,
        DriverError,
        NoProcess,
        NoRoom,
        Refused,
        Ruined,
        Unreachable,
    )
    from ckptscope.checkpoint.job import Job
    from ckptscope.checkpoint.listing import ProcessInfo, processes
    from ckptscope.checkpoint.process import Process
    from ckptscope.checkpoint.shim.launching import launch
    from ckptscope.checkpoint.shim.overview import Status
    from ckptscope.checkpoint.shim.prepare import Prepared
    from ckptscope.checkpoint.transition.result import MemberResult, Result
    from ckptscope.errors import Error, UsageError
    from ckptscope.image.opening import Image, open_image
    from ckptscope.snapshots.store import Store
    from ckptscope.tracer.tracing import Trace, trace, tracing
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
