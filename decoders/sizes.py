"""How much memory a call allocated, mapped, copied or gave back."""

from typing import Any

from ckptscope.decoders.call import DecodedCall
from ckptscope.decoders.ioctls import inner_fields


def heap_arm(args: dict[str, Any]) -> dict[str, Any]:
    """The fields of the arm of NVOS32's union that the call used, if that is known."""
    arms = args.get("data")
    arm = next(iter(arms.values())) if isinstance(arms, dict) and len(arms) == 1 else None
    return arm if isinstance(arm, dict) else {}


def memory_bytes(call: DecodedCall) -> int | None:
    """None: the call is not about a range of memory, or was not decoded."""
    fields = inner_fields(call.args)
    if call.escape == "NV_ESC_RM_ALLOC":
        # Other classes have a `size` too, which is that of their parameters.
        fields = inner_fields(call.params) if "MEMORY" in call.name else {}
    elif call.escape == "NV_ESC_RM_VID_HEAP_CONTROL":
        fields = heap_arm(fields)
    for name in ("length", "size", "allocSize", "limit"):
        if isinstance(value := fields.get(name), int) and 0 < value < 1 << 62:
            return value + (name == "limit")
    return None
