"""Run a guide's shell blocks as they are written, on free ports and in a folder of their own."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from support.standin import ROOT

SWAPPING = "docs/serving.md#Swapping by hand"
VLLM = f"""#!{sys.executable}
import runpy, sys
from http.server import BaseHTTPRequestHandler as Handler
Handler.do_POST = lambda it: (it.rfile.read(int(it.headers["Content-Length"])), it.do_GET())
del sys.argv[1:-1]
runpy.run_path("examples/serve.py", run_name="__main__")
"""


def shell_blocks(guide):
    """Those of the page or, as in PAGE#HEADING, of one section."""
    page, _, heading = guide.partition("#")
    text = (ROOT / page).read_text()
    if heading:
        text = text.split(f"\n## {heading}\n")[1].partition("\n## ")[0]
    return re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S)


def follow(world, guide, folder, server, seconds=100, skip=0):
    """What it printed, after `skip` blocks. `server` stands for examples/serve.py and vLLM."""
    script = "".join(shell_blocks(guide)[skip:])
    with ExitStack() as stack:
        for port in ("8001", "8002"):
            free = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            script = re.sub(rf"\b{port}\b", str(free.getsockname()[1]), script)
    (folder / "examples").mkdir()
    shutil.copy(ROOT / "examples" / "swap.py", folder / "examples")
    (folder / "examples" / "serve.py").symlink_to(server)
    (folder / "vllm").write_text(VLLM)
    (folder / "vllm").chmod(0o755)
    env = {"PATH": f"{folder}:{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "*"}
    with (folder / "printed").open("w") as printed:
        shell = world.popen(
            ["bash", "-exc", script], env, cwd=folder, stdout=printed, stderr=subprocess.STDOUT
        )
    try:
        assert shell.wait(seconds) == 0
    finally:
        for detached in folder.glob("*/pid") if shell.poll() != 0 else ():
            with suppress(ProcessLookupError):
                os.kill(int(detached.read_text()), 9)
        for log in (folder / "printed", *folder.glob("*/log"), *folder.glob("*/*/*.log")):
            print(log.read_text())
    return (folder / "printed").read_text()


def tokens(printed):
    return re.findall(r"^token (\d+)$", printed, re.M)


def check_swap_guide(printed):
    first, _, again = tokens(printed)
    assert first == again
    fast, direct, stock = re.split(r"\+ CKPTSCOPE_(?:DIRECT=1|FAST=0)", printed)
    assert fast.count("first token after") == 6 and "by the staging path" in fast
    assert direct.count("first token after") == 4 and "by the direct path" in direct
    assert stock.count("first token after") == 3 and "was accelerated" not in stock
    assert "switched off" in stock


def check_same_answer(printed):
    first, again = tokens(printed)
    assert first == again
