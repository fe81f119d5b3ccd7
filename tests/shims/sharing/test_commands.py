"""What `status`, `doctor`, `image` and `trace` say of shared memory."""

import json
import re

from support.operating import pids
from support.sharing import DIRECT, RING, Ranks, check_shared
from support.snapshots import free_port, get
from support.standin import CKPTSCOPE, MIB, wait_for


def test_status_and_doctor_name_the_peers(world):
    ranks = Ranks(world, DIRECT, DIRECT)
    ranks.share("descriptor", *ranks)
    owner, importer = (["--pid", rank.pid] for rank in ranks)
    said = world.ckptscope("status", *owner).stdout
    assert f"exported 4.0 MiB and imported 0 B. Its peers: {ranks[1].pid}." in said
    found = json.loads(world.ckptscope("status", *importer, "--json").stdout)["sharing"]
    assert (found["imported_bytes"], found["peers"]) == (4 * MIB, [ranks[0].pid])
    findings = json.loads(world.ckptscope("doctor", *importer, "--json", status=1).stdout)
    kept, alone = (each for each in findings if each["check"] == "shared-memory")
    assert (kept["level"], alone["level"]) == ("ok", "blocker")
    assert f"with process {ranks[0].pid}, outside the job" in alone["detail"]


def test_the_doctor_passes_a_whole_job_and_warns_of_ranks_on_one_gpu(world):
    world.set("capacity", 1 << 30)
    server = world.popen([*DIRECT, *RING, port := free_port(), "legacy", 2])
    wait_for(lambda: get(port))
    findings = json.loads(world.ckptscope("doctor", "--pid", server.pid, "--json").stdout)
    levels = [(f["check"], f["level"]) for f in findings]
    assert levels.count(("shared-memory", "ok")) == 2 and ("preemption", "warning") in levels


def test_the_owners_image_holds_it_and_an_edit_reaches_the_importer(world):
    ranks = Ranks(world, DIRECT, DIRECT)
    owners, importers = views = ranks.share("legacy", *ranks)
    world.ckptscope("suspend", *pids(ranks))
    place = ["--pid", ranks[1].pid, "--gpu-address", importers.address]
    said = world.ckptscope("image", "read", *place, status=1).stderr
    assert f"only in the image of process {ranks[0].pid}" in said
    place = ["--pid", ranks[0].pid, "--gpu-address", owners.address]
    world.ckptscope("image", "write", *place, "--value", 424242)
    world.ckptscope("resume", *pids(ranks))
    assert ranks[1](f"struct.unpack('i', read({importers.address}, 4))") == (424242,)
    check_shared(views)


def test_a_trace_shows_its_steps(world, tmp_path):
    capture = tmp_path / "ranks.ckpt"
    ranks = Ranks(world, [*CKPTSCOPE, "trace", "--direct", "-o", capture, "--"], DIRECT)
    ranks.share("legacy", *ranks), ranks.share("descriptor", *ranks[::-1])
    for verb in ("suspend", "resume"):
        world.ckptscope(verb, *pids(ranks))
    assert ranks[0].finish() == 0
    shown = world.ckptscope("show", capture, "--name", "direct_*").stdout
    steps = re.findall(r"direct_(\w+)", shown)
    assert (steps[0], *steps[-2:]) == ("unshare", "export", "import")
    world.ckptscope("report", capture), world.ckptscope("explain", capture)
