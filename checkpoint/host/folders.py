"""Where ckptscope keeps what must outlast a command."""

import os


def state_folder(name: str) -> str:
    """The path of that folder in the user's state directory. It may not exist yet."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return os.path.join(state, "ckptscope", name)
