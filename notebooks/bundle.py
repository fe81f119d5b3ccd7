"""Make a live run the notebooks' bundled data, without what identifies the machine.

    CKPTSCOPE_LAB=/tmp/lab jupyter execute notebooks/1-counter.ipynb
    python notebooks/bundle.py /tmp/lab
    CKPTSCOPE_LAB=bundled jupyter execute --inplace notebooks/1-counter.ipynb

A run of the protocol's notebook also becomes the baseline of `ckptscope protocol check`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from ckptscope.analysis.export.scrub import scrub
from ckptscope.experiments.protocol import findings
from ckptscope.experiments.protocol.steps import META_KEY, heard, session_of
from ckptscope.tracer.capture import writer
from ckptscope.tracer.capture.reader import CaptureFile

HERE = Path(__file__).resolve().parent
CAPTURES = {"counter": [], "phases": ["cycle.ckpt"], "protocol": ["protocol.ckpt"], "sweep": []}


def renumbered_session(original, scrubbed):
    """Scrubbing drops the list of steps, and gives the UUIDs in the commands new values."""
    session = session_of(original)
    sides = (heard(capture, session) for capture in (original, scrubbed))
    new = {}
    for before, after in zip(*sides, strict=True):
        for uuid in (uuid for pair in before.step["pairs"] for uuid in pair):
            at = before.command.message.index(bytes.fromhex(uuid))
            new[uuid] = after.command.message[at : at + 16].hex()
    for step in session["steps"]:
        step["pairs"] = [[new.get(uuid, "00" * 16) for uuid in pair] for pair in step["pairs"]]
    return session


def bundle_protocol(original, output):
    with tempfile.TemporaryDirectory() as scratch:
        scrub(original, Path(scratch, "scrubbed"))
        scrubbed = CaptureFile(Path(scratch, "scrubbed"))
        session = {META_KEY: renumbered_session(original, scrubbed)}
        with writer.create(output, scrubbed.meta | session) as copy:
            for record in scrubbed.records():
                copy.add(record)
    baseline = json.dumps(findings.findings(CaptureFile(output)), indent=1)
    findings.BASELINE.write_text(baseline + "\n")


def main(source):
    for name, captures in CAPTURES.items():
        if not (source / name).is_dir():
            continue
        (folder := HERE / "data" / name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name / "log.json", folder / "log.json")
        for capture in captures:
            bundle = bundle_protocol if name == "protocol" else scrub
            bundle(CaptureFile(source / name / capture), folder / capture)
            (folder / capture).chmod(0o644)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
