"""Which GPU takes the place of which at a restore."""

from collections.abc import Iterable, Mapping

from ckptscope.checkpoint.driver.protocol import MAX_PAIRS
from ckptscope.errors import UsageError

DeviceMap = str | Mapping[str, str]


def uuid_bytes(text: str) -> bytes:
    digits = str(text).strip().lower().removeprefix("gpu-").replace("-", "")
    if len(digits) != 32 or digits.strip("0123456789abcdef"):
        raise UsageError(f"{text!r} is not a GPU's UUID. `nvidia-smi -L` lists them.")
    return bytes.fromhex(digits)


def uuid_text(uuid: bytes) -> str:
    digits = uuid.hex()
    return "-".join(("GPU", digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:]))


def parse(device_map: DeviceMap | None) -> dict[bytes, bytes]:
    """From `OLD=NEW,OLD=NEW`, or from a mapping of UUIDs."""
    named: Iterable[tuple[str, str]]
    if device_map is None:
        return {}
    if isinstance(device_map, str):
        split = [pair.split("=") for pair in device_map.split(",")]
        if any(len(pair) != 2 for pair in split):
            raise UsageError("Write a device map as OLD_UUID=NEW_UUID, with commas between pairs.")
        named = [(old, new) for old, new in split]
    elif isinstance(device_map, Mapping):
        named = device_map.items()
    else:
        raise UsageError('Give a device map as "OLD_UUID=NEW_UUID,..." or as a dict of UUIDs.')
    pairs = [(uuid_bytes(old), uuid_bytes(new)) for old, new in named]
    if any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        raise UsageError("The device map names a GPU twice on one side. Name each once.")
    if len(pairs) > MAX_PAIRS:
        raise UsageError(f"A device map holds at most {MAX_PAIRS} pairs.")
    return dict(pairs)
