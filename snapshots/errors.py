"""What can go wrong with a snapshot."""

from ckptscope.checkpoint.errors import NoRoom
from ckptscope.errors import Error


class CriuFailed(Error):
    """CRIU is missing, or could not do its part."""

    code = "criu"


class CriuNoRoom(NoRoom, CriuFailed):
    """CRIU filled a disk."""


class NoNamespace(CriuFailed):
    """This machine does not let us make a namespace that CRIU would need."""
