"""What can go wrong with a store."""

from ckptscope.checkpoint.errors import Refused


class Mismatch(Refused):
    """This machine, or this version of ckptscope, cannot run the snapshot."""

    code = "mismatch"
