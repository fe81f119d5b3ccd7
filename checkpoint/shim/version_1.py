"""The channel's first protocol, which the shim of ckptscope 0.2.0 speaks.

A snapshot carries its shim, so this is stored data. Messages have not changed. Its replies had no
code and no list of features, and told a failed order by a field of that order's own. Since that
shim's wording cannot change any more, its codes are worked out from it, here and nowhere else.
"""

from __future__ import annotations

from collections.abc import Sequence

from ckptscope.checkpoint.shim.codes import Code
from ckptscope.checkpoint.shim.orders import Order
from ckptscope.checkpoint.shim.status import store_code

_SETTINGS = "FAST KEEP SKIP_ZEROS DIRECT PACK GUARD STACKS THREADS MAX_RAM COPY RECORD STORE SPILL"
_FAILURE_FIELDS = {  # by order
    "PREPARE": "why_not_prepared",
    "PARK": "direct.why_not_parked",
    "COPY_AHEAD": "direct.why_not_copied",
    "PATCH": "direct.why_not_patched",
    "RESERVE_SPILL": "guard.why_not_reserved",
    "STORE_CHOOSE": "store.why_not",
    "STORE_MOVED_TO": "store.why_not",
    "STORE_FINISH": "store.why_not",
    "STORE_RECALL": "store.why_not",
}
FEATURES = frozenset(
    [*_FAILURE_FIELDS, "STORE_PREFETCHED", "FORCE_RESTORE", "SURVEY_GPUS"]
    + [f"CKPTSCOPE_{name}" for name in _SETTINGS.split()]
)
_WRONG_STATE = ("is not locked", "is checkpointed", "is not on the GPU")
_NO_ROOM = ("host memory", "out of memory")


def _code(why: str) -> Code:
    if not why:
        return Code.OK
    if why.endswith(_WRONG_STATE):
        return Code.WRONG_STATE
    return Code.NO_ROOM if any(words in why for words in _NO_ROOM) else Code.UNABLE


def _failure(fields: dict[str, str], name: str) -> tuple[Code, str]:
    if fields.get("invalid") == name:
        return Code.INVALID, "its value makes no sense"
    why = fields.get(_FAILURE_FIELDS[name], "") if name in _FAILURE_FIELDS else ""
    if why and name.startswith("STORE_"):
        return store_code(int(fields["store.errno"])), why
    return _code(why), why


def upgraded(fields: dict[str, str], orders: Sequence[Order]) -> dict[str, str]:
    """Return the fields that today's shim would have given in reply to these orders."""
    added = {"features": " ".join(FEATURES), "background_ns": fields.get("sweep_ns", "")}
    for phase in ("checkpoint", "restore", "prepare"):
        added[f"direct.{phase}.code"] = str(_code(fields.get(f"direct.{phase}.why_not", "")))
    for order in orders:
        code, why = _failure(fields, order.name)
        if code:
            return fields | added | {"code": str(code), "failed": order.name, "why": why}
    return fields | added
