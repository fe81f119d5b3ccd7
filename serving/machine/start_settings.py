"""What a server's start depends on, beside its model's fingerprint and the files that it reads."""

import os
import re
import shutil
from collections.abc import Mapping

from ckptscope.checkpoint.shim.channel import LIBRARY
from ckptscope.serving.config import Model
from ckptscope.serving.engines.keys import RANDOM_KEY

# These differ from start to start, or from one login, unit, pod or node to the next.
_PASSING_VARIABLES = re.compile(
    r"PORT|CUDA_VISIBLE_DEVICES|NVIDIA_VISIBLE_DEVICES"
    r"|CKPTSCOPE_(READS|CRIU|RUNTIME_DIR|MACHINE_CREDENTIALS)"
    r"|_|(OLD)?PWD|SHLVL|HOSTNAME|MAIL|DISPLAY|WINDOWID|LINES|COLUMNS|LS_COLORS|(COLOR)?TERM.*"
    r"|(SSH|SUDO|XDG_SESSION|DBUS|GPG|VSCODE|RAY|LISTEN|WATCHDOG|MEMORY_PRESSURE)_.*|TMUX.*|STY"
    r"|XDG_(STATE_HOME|RUNTIME_DIR)|INVOCATION_ID|JOURNAL_STREAM|SYSTEMD_EXEC_PID|MANAGERPID"
    r"|(MY_)?(POD|NODE|HOST)_(NAME|IP|UID)|.*_SERVICE_(HOST|PORT.*)|.*_PORT_\d+_(TCP|UDP).*"
)


def of(model: Model, env: Mapping[str, str]) -> dict[str, str]:
    """Return them by name, for a server that would get that environment."""
    preloads = env.get("LD_PRELOAD", "").replace(":", " ").split()
    lasting = {
        f"${name}": value
        for name, value in env.items()
        if not _PASSING_VARIABLES.fullmatch(name) and name not in model.env
        if not RANDOM_KEY.fullmatch(value)  # a replica keeps the one that it has
        if not (name.endswith("_PORT") and value.startswith("tcp://"))  # Kubernetes's
    }
    program = os.path.join(model.cwd, model.cmd[0]) if os.sep in model.cmd[0] else model.cmd[0]
    return lasting | {
        "$LD_PRELOAD": " ".join(each for each in preloads if not each.endswith(LIBRARY)),
        "its folder": os.path.realpath(model.cwd),
        "its program": os.path.realpath(shutil.which(program, path=env.get("PATH")) or "/"),
    }
