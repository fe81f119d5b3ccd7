"""For the whole soak: CKPTSCOPE_SOAK=20000 scripts/test -n0 -s tests/serving/test_soak.py"""

import json
import os
import subprocess
import sys

import pytest

from support.operating import needs_namespaces
from support.standin import ROOT, plain_environment

REQUESTS, SEED = int(os.getenv("CKPTSCOPE_SOAK", "300")), os.getenv("CKPTSCOPE_SOAK_SEED", "1")
# No process can escape from there. The shell is process 1, and reaps the orphans.
OWN_PROCESSES = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
OWN_PROCESSES += ["sh", "-c", '"$@"; exit $?', "sh"]


@needs_namespaces
@pytest.mark.timeout(400 + REQUESTS // 5)
def test_no_mishap_gives_a_wrong_answer_or_leaves_anything_behind(standin_libraries, tmp_path):
    command = [sys.executable, "-m", "support.soak", standin_libraries, tmp_path, REQUESTS, SEED]
    env = plain_environment() | {"PYTHONPATH": str(ROOT / "tests")}
    printed = subprocess.check_output([*OWN_PROCESSES, *map(str, command)], env=env)
    print(json.dumps(found := json.loads(printed), indent=1))
    assert not {kind: cases for kind, cases in found["faults"].items() if cases}
    assert found["requests"] == REQUESTS and len(found["mishaps"]) == 11
    assert found["moves"].keys() >= {"parked>running", "host>running", "store>running"}
    assert found["most"]["memory_mib"] < found["last_gateway"][0]["memory_mib"] + 20
    assert max(found["most"][kind] for kind in ("threads", "descriptors")) < 100
    assert found["most"]["disk_mib"] < 128
