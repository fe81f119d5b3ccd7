"""A container engine in miniature. Usage: container.py daemon|run|stop FOLDER [COMMAND...]

As with Docker, the command runs as the daemon's child, and outlives a client that is killed.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

role, folder, *command = sys.argv[1:]
wanted = Path(folder, "container")


def wait_until(condition):
    while not condition():
        time.sleep(0.02)


if role == "run":
    wanted.with_suffix(".new").write_text(json.dumps(command))
    os.link(wanted.with_suffix(".new"), wanted)  # its name may be taken only once
    wanted.with_suffix(".new").unlink()
    wait_until(lambda: not wanted.exists())
elif role == "stop":
    wanted.with_suffix(".stop").touch()
    wait_until(lambda: not wanted.exists())
while role == "daemon":
    wait_until(wanted.exists)
    with subprocess.Popen(json.loads(wanted.read_text())) as child:
        wait_until(wanted.with_suffix(".stop").exists)
        child.kill()
    wanted.with_suffix(".stop").unlink()
    wanted.unlink()
