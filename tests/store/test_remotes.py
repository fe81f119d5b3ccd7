"""Push and pull, to a folder and to a real S3 server, with all that can go wrong on the way."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from ckptscope import Refused, Store, UsageError
from ckptscope.store.remote import credentials
from support import made_up
from support.s3 import BUCKET, Relay, needs_s3
from support.snapshots import HARMS, chunk_names, files_in, harmed
from support.standin import CKPTSCOPE, MIB


class Site:
    """A store with the snapshot "a", a remote, and the commands between them."""

    def __init__(self, world, disk, url, env):
        self.world, self.url, self.env = world, url, env
        self.here, self.there = made_up.snapshot(disk / "here", "a", range(12)), disk / "there"
        self.total = Store(self.here).snapshots()[0].stored_bytes

    def words(self, verb, *flags, name="a", store=None):
        store = store or (self.here if verb == "push" else self.there)
        return ["snapshot", verb, name, self.url, "--store", store, "--json", *flags]

    def __call__(self, verb, *flags, status=0, env=None, **what):
        words = self.words(verb, *flags, **what)
        return json.loads(self.world.ckptscope(*words, status=status, env=env or self.env).stdout)

    def has_arrived(self):
        def content(store):
            kept = (
                path for path in files_in(store) if path.parent.name not in ("drafts", store.name)
            )
            return {path.relative_to(store): path.read_bytes() for path in kept}

        return Store(self.there).verify() == [] and content(self.there) == content(self.here)


@pytest.fixture
def cloud(world, disk, s3):
    site = Site(world, disk, f"s3://{BUCKET}/{disk.name}", s3.env)
    site.bucket = s3.bucket(disk.name)
    return site


@pytest.fixture
def folder(world, disk):
    return Site(world, disk, (disk / "a bucket").as_uri(), {})


@pytest.fixture(params=["folder", pytest.param("cloud", marks=needs_s3)])
def site(request):
    return request.getfixturevalue(request.param)


def test_a_snapshot_goes_there_and_back_and_no_chunk_goes_twice(site):
    assert site("pull", status=1)["code"] == "not_found" and not site.there.exists()
    for verb in ("push", "pull"):
        assert site(verb) == {"name": "a", "copied_bytes": site.total, "found_bytes": 0}
        assert site(verb) == {"name": "a", "copied_bytes": 0, "found_bytes": site.total}
    assert (
        site.has_arrived() and (site.there / "key").read_bytes() == (site.here / "key").read_bytes()
    )
    made_up.snapshot(site.here, "a", range(1, 13), pages_bytes=9)
    for verb in ("push", "pull"):
        assert site(verb, status=1)["code"] == "exists"
        assert 2 * MIB < site(verb, "--replace")["copied_bytes"] < 3 * MIB
    assert Store(site.there).remove() > 0 and Store(site.here).remove() > 0 and site.has_arrived()
    written = [*site.there.rglob("*"), *site.here.parent.glob("a bucket/**/*")]
    assert not any(path.stat().st_mode & 0o077 for path in written)
    secret = site.env.get("AWS_SECRET_ACCESS_KEY", "no secret").encode()
    assert not any(secret in path.read_bytes() for path in files_in(site.here.parent))


def test_of_two_pushers_at_once_one_gets_the_name_and_its_snapshot_is_whole(site, disk):
    stores = [site.here, made_up.snapshot(disk / "other", "a", range(6, 18))]

    def run(verb, store):
        return site.world.run([*CKPTSCOPE, *site.words(verb, store=store)], site.env)

    with ThreadPoolExecutor() as pool:
        pushes = [*pool.map(run, ["push"] * 2, stores)]
        assert sorted(json.loads(done.stdout).get("code", "") for done in pushes) == ["", "exists"]
        site.here = stores[pushes[0].returncode]
        pulls = [json.loads(done.stdout) for done in pool.map(run, ["pull"] * 2, [site.there] * 2)]
    assert sorted(each["copied_bytes"] for each in pulls) == [0, site.total] and site.has_arrived()


@needs_s3
@pytest.mark.parametrize("verb", ["push", "pull"])
def test_one_that_is_killed_shows_nothing_and_the_next_goes_on(cloud, s3, verb):
    if verb == "pull":
        cloud("push")
    running = []
    for budget in (0, 3000, MIB, cloud.total // 2, cloud.total * 9 // 10):
        with closing(Relay(s3, budget, lambda: running[-1].kill())) as relay:
            running.append(cloud.world.popen([*CKPTSCOPE, *cloud.words(verb)], relay.env))
            if running[-1].wait(60) == 0:  # what was left fitted
                assert json.loads(running[-1].stdout.read())["found_bytes"] > 0
                break
        assert not cloud.bucket.list("snapshots").collect() or verb == "pull"
        assert not cloud.there.exists() or Store(cloud.there).snapshots() == []
    assert len(running) > 3 and cloud(verb)["found_bytes"] > 0
    cloud("pull")
    assert cloud.has_arrived()


KILLED = """
import os, sys, threading
from ckptscope.cli._main import main
left, lock = [int(sys.argv.pop(1))], threading.Lock()
def count(event, arguments):
    writes = event == "open" and isinstance(arguments[2], int) and arguments[2] & os.O_CREAT
    if writes or event in ("os.rename", "os.link", "os.mkdir", "os.chmod"):
        with lock:
            left[0] -= 1
            left[0] or os.kill(os.getpid(), 9)
sys.dont_write_bytecode = True
sys.addaudithook(count)
sys.exit(main())
"""


@pytest.mark.parametrize("verb", ["push", "pull"])
def test_a_kill_at_any_change_of_a_file_leaves_it_whole_or_unseen(folder, disk, verb):
    made_up.snapshot(folder.here, "a", range(1), pages_bytes=9)
    Store(folder.here).remove()
    if verb == "pull":
        folder("push")
    for step in range(1, 99):
        folder.there = disk / f"there{step}"
        folder.url += str(step) * (verb == "push")
        if not folder.world.run(
            [sys.executable, "-c", KILLED, step, *folder.words(verb)]
        ).returncode:
            break
        if verb == "push":
            assert not [*disk.glob("a bucket*/snapshots/*")][step - 1 :]
            Store(folder.here).push("a", folder.url)
        else:
            assert not folder.there.exists() or Store(folder.there).verify() == []
        Store(folder.there).pull("a", folder.url)
        assert folder.has_arrived()
    assert 10 < step < 98


@needs_s3
@pytest.mark.parametrize("verb", ["push", "pull"])
def test_a_lost_connection_is_taken_up_again_or_else_told(cloud, s3, verb):
    if verb == "pull":
        cloud("push")
    with closing(Relay(s3, cloud.total // 3)) as relay:
        failure = cloud(verb, status=1, env=relay.env)
    assert failure["code"] == "remote" and "Another try goes on" in failure["error"]
    with closing(Relay(s3, 3 * MIB, recovers=True)) as relay:
        cloud(verb, env=relay.env)
    cloud("pull")
    assert relay.is_lost and cloud.has_arrived()


@needs_s3
@pytest.mark.parametrize("kind", ["chunks", "parts", "snapshots"])
def test_a_damaged_object_is_named_and_a_push_mends_it(cloud, kind):
    cloud("push")
    key = max(cloud.bucket.list(kind).collect(), key=lambda each: each["size"])["path"]
    content = bytes(cloud.bucket.get(key).bytes())
    for harm in HARMS.values():
        bad = harm(content, len(content) // 2)
        cloud.bucket.delete(key) if bad is None else cloud.bucket.put(key, bad)
        failure = cloud("pull", status=1)
        is_unseen = bad is None and kind == "snapshots"
        assert failure["code"] == ("not_found" if is_unseen else "damaged")
        assert is_unseen or (key in failure["error"] and "--verify" in failure["error"])
        assert not cloud.there.exists() or Store(cloud.there).snapshots() == []
    cloud.bucket.put(key, HARMS["flipped"](content, 99))
    assert cloud("push", "--verify", "--replace")["copied_bytes"] <= len(content)
    cloud("pull")
    assert cloud.has_arrived()


def test_damage_in_a_store_is_not_pushed_and_a_pull_mends_it(folder, disk):
    for path in (files_in(folder.here / "chunks")[0], folder.here / "snapshots/a/pages-1.img"):
        with harmed(path, "flipped"):
            assert path.name in folder("push", status=1)["error"]
            assert not (disk / "a bucket" / "snapshots").exists()
        folder("push")
        folder("pull")
        (folder.there / path.relative_to(folder.here)).write_bytes(b"spoiled")
        assert folder("pull")["copied_bytes"] > 0 and folder.has_arrived()
        subprocess.run(["rm", "-r", disk / "a bucket"], check=True)


def test_a_full_disk_keeps_what_it_had_and_is_left_no_fuller(site, disk):
    site("push")
    site.there.mkdir()
    script = (
        'mount -t tmpfs -o size=20M none "$0" && cp -a "$0.old/." "$0" && { "$@"; ls -R "$0" >&2; }'
    )
    old = made_up.snapshot(disk / "there.old", "old", range(100, 102), pages_bytes=9)
    command = ["unshare", "--mount", "sh", "-c", script, site.there, *CKPTSCOPE]
    done = site.world.run([*command, *site.words("pull")], site.env)
    if not done.stdout:
        pytest.skip("cannot mount a small file system")
    assert json.loads(done.stdout)["code"] == "no_room" and "Make room" in done.stderr
    assert [word for word in done.stderr.split() if word.endswith(".raw")] == chunk_names(old)
    assert "snapshots/old" in done.stderr and ".draft" not in done.stderr.partition("again.")[2]


@needs_s3
def test_wrong_credentials_and_a_missing_bucket_are_told_from_a_missing_snapshot(cloud):
    failure = cloud("push", status=1, env=cloud.env | {"AWS_SECRET_ACCESS_KEY": "mistyped"})
    assert failure["code"] == "no_permission" and "mistyped" not in failure["error"]
    cloud.url = "s3://misspelt/a"
    assert "s3://misspelt/a" in cloud("pull", status=1)["error"]


@pytest.mark.parametrize("scheme", credentials.SCHEMES)
def test_without_credentials_no_client_is_made(disk, monkeypatch, scheme):
    monkeypatch.setitem(sys.modules, "ckptscope.store.remote.in_cloud", None)
    monkeypatch.setattr(os, "environ", {"AWS_ACCESS_KEY_ID": "half", "AZURE_CLIENT_ID": "half"})
    with pytest.raises(Refused, match="no credentials"):
        Store(disk).pull("a", f"{scheme}://bucket")


@pytest.mark.parametrize(
    "url",
    ["/a/folder", "file://a/b", "ftp://a", "s3://", "s3://key:hunter2@b", "az://b?sig=hunter2"],
)
def test_a_bad_url_is_refused_and_not_repeated(disk, url):
    with pytest.raises(UsageError) as refusal:
        Store(disk).push("a", url)
    assert "hunter2" not in str(refusal.value)
