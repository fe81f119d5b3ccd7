"""Compare another libcuda with the installed one, over the same kernel driver and GPU.

FOLDER holds the other libcuda.so.1 and its PTX compiler, as NVIDIA's cuda-compat package has them.
OUTPUT gets the captures and the findings. Each step runs even if the one before it failed.

Usage: python benchmarks/other_libcuda.py FOLDER OUTPUT [SIZE]    (default: 2GiB)
"""

import os
import subprocess
import sys
import time
from pathlib import Path


def main(folder: Path, output: Path, size: str) -> int:
    output.mkdir(parents=True, exist_ok=True)
    installed = os.environ | {"XDG_STATE_HOME": str(output / "state")}
    search = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    other = installed | {"LD_LIBRARY_PATH": search}
    compare = f"cycle --size {size} --compare -o"
    steps = [
        (installed, "protocol capture --json -o installed-protocol.ckpt", "installed.json"),
        (other, "protocol check --baseline installed.json -o other-protocol.ckpt", "check.txt"),
        (other, f"{compare} other.ckpt", "other.txt"),
        (installed, f"{compare} installed.ckpt", "installed.txt"),
    ]
    failures = 0
    for environment, command, name in steps:
        began, words = time.monotonic(), [sys.executable, "-m", "ckptscope", *command.split()]
        done = subprocess.run(words, cwd=output, env=environment, stdout=subprocess.PIPE, text=True)
        (output / name).write_text(done.stdout)
        failures += done.returncode != 0
        print(f"$ {command}: status {done.returncode} in {time.monotonic() - began:.1f} s")
        print("" if "--json" in command else done.stdout, flush=True)
    return bool(failures)


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    folder, output = (Path(name).resolve() for name in sys.argv[1:3])
    sys.exit(main(folder, output, *sys.argv[3:4] or ["2GiB"]))
