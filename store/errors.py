"""What can go wrong with a store."""

from ckptscope.checkpoint.errors import NoRoom, Refused


class Mismatch(Refused):
    """This machine, or this version of ckptscope, cannot run the snapshot."""

    code = "mismatch"


class DiskFull(NoRoom):
    """A push or a pull has filled the disk."""
