"""Run `ckptscope`, and meet its STEPth kind of change to the store with HOW: kill or full.

Usage: python interrupted.py STORE STEP HOW ARGUMENT...
"""

import errno
import os
import re
import signal
import sys

from ckptscope.cli._main import main

store, step, how, *arguments = sys.argv[1:]
seen = []


def meet(event, words):
    path = str(words[0]) if words else ""
    is_change = event in ("os.mkdir", "os.rename", "sync") or (event == "open" and words[1] == "w")
    if event == "os.mkdir" and os.path.exists(path):
        return
    if event == "subprocess.Popen" and "dump" in words[1]:
        kind = "dump"
    elif is_change and path.startswith(store):
        kind = event + re.sub(r"draft-\w+|[\w-]+\.img|\d", "", path.removeprefix(store))
    else:
        return
    if kind not in seen:
        seen.append(kind)
        if len(seen) == int(step):
            print(f"met {kind}", file=sys.stderr, flush=True)
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fsync(fd, real=os.fsync):
    path = os.readlink(f"/proc/self/fd/{fd}")
    meet("sync", [path if os.path.isdir(path) else f"{store}/file"])
    real(fd)


os.fsync = fsync
sys.addaudithook(meet)
sys.exit(main(arguments))
