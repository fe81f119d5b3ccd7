"""Keep two starts that run at once from both finding the same port, name or file free."""

import hashlib
import socket
from contextlib import ExitStack


def reserve(stack: ExitStack, thing: object) -> bool:
    """Return whether the thing is ours until `stack` closes, or we die.

    A reservation is an abstract socket's name, so it reaches just as far as a port does.
    """
    holder = stack.enter_context(socket.socket(socket.AF_UNIX))
    try:
        holder.bind(f"\0ckptscope-reserved-{hashlib.sha256(ascii(thing).encode()).hexdigest()}")
    except OSError:
        return False
    return True
