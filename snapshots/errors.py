"""What can go wrong with a snapshot."""

from ckptscope.checkpoint.errors import Refused
from ckptscope.errors import Error


class Mismatch(Refused):
    """This machine, or this version of ckptscope, cannot run the snapshot."""

    code = "mismatch"


class CriuFailed(Error):
    """CRIU is missing, or could not do its part."""

    code = "criu"


class NoNamespace(CriuFailed):
    """This machine does not let us make a namespace that CRIU would need."""
