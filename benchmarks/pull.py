"""Time `snapshot pull` beside a plain download of the same bytes from the same S3 server.

    python benchmarks/pull.py [GIB]

It runs SeaweedFS's `weed` on loopback. The plain download is curl's, of one object into one file,
by a signed URL. A pull ends only when all is on disk, so the download is also timed with a sync.
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from datetime import timedelta
from pathlib import Path

import obstore

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from ckptscope import Store
from ckptscope.text import GIB, MIB, size
from support import made_up
from support.s3 import BUCKET, S3
from support.snapshots import files_in

ROUNDS = 5


def rate(bytes_per_s: float) -> str:
    return f"{bytes_per_s / MIB:.0f} MiB/s"


def main(gib: float) -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top, closing(S3(Path(top))) as s3:
        here, there, file = (Path(top, name) for name in ("here", "there", "file"))
        made_up.snapshot(here, "a", range(int(gib * 0.8 * 512)), int(gib * 0.2 * GIB))
        total, url = Store(here).snapshots()[0].stored_bytes, f"s3://{BUCKET}/pull"

        def timed(*command: object) -> float:
            began = time.perf_counter()
            options = {"env": os.environ | s3.env, "stdout": subprocess.DEVNULL, "check": True}
            subprocess.run([*map(str, command)], **options)
            return time.perf_counter() - began

        snapshot = [sys.executable, "-m", "ckptscope", "snapshot"]
        took = timed(*snapshot, "push", "a", url, "--store", here)
        print(f"push of {size(total)}: {rate(total / took)}")
        s3.bucket().put("whole", (path.read_bytes() for path in files_in(here)))
        signed = obstore.sign(s3.bucket(), "GET", "whole", timedelta(hours=1))
        shutil.rmtree(here)
        seconds: dict[str, list[float]] = {"curl": [], "curl and sync": [], "pull": []}
        for _ in range(ROUNDS):
            seconds["curl"].append(timed("curl", "--silent", "--fail", "--output", file, signed))
            seconds["curl and sync"].append(seconds["curl"][-1] + timed("sync", file))
            file.unlink()
            seconds["pull"].append(timed(*snapshot, "pull", "a", url, "--store", there))
            shutil.rmtree(there)
        for name, each in seconds.items():
            share = statistics.median(each) / statistics.median(seconds["pull"])
            times = ", ".join(f"{one:.2f}" for one in each)
            print(f"{name}: {rate(total / statistics.median(each))} ({times} s); pull {share:.0%}")


if __name__ == "__main__":
    main(float(sys.argv[1]) if sys.argv[1:] else 1)
