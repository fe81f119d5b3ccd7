"""Three real Ray nodes, each with a store of its own, and a real S3 server between them."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from ckptscope import Store
from support import ray_cluster
from support.gateway import kill_servers, model, text_of
from support.s3 import BUCKET, needs_s3
from support.snapshots import files_in, needs_criu
from support.standin import wait_for

pytestmark = [ray_cluster.needs_ray, needs_criu, needs_s3, pytest.mark.timeout(400)]


@pytest.fixture
def cluster(world, disk, s3):
    env = s3.env | {"CKPTSCOPE_CRIU": os.environ.get("CKPTSCOPE_CRIU", "")}
    with tempfile.TemporaryDirectory(dir="/tmp", prefix="r", ignore_cleanup_errors=True) as home:
        yield (cluster := ray_cluster.Cluster(world, Path(home), 3, disk, env))
        cluster.close()
        kill_servers(Path(home))


def test_one_node_saves_and_the_others_pull(cluster, serve, s3, disk, tmp_path):
    models = {"a": model(4, snapshot=True, replicas={"max": 3}, concurrency=1)}
    top = {"store": str(disk), "remote": f"s3://{BUCKET}/{disk.name}"}
    gateway = serve(models, "--ray", cluster.address, env=cluster.env, **top)
    wait_for(lambda: len(gateway.ask("/status")["nodes"]) == 3, 120)
    streams = []
    for _ in range(3):
        stream = gateway.stream("a", hold=str(tmp_path / "go"))
        streams.append((stream.readline(), stream))
        wait_for(lambda: s3.bucket(disk.name).list("snapshots").collect())
    (tmp_path / "go").touch()
    assert [text_of(first + rest.read()) for first, rest in streams] == ["ok ok ok "] * 3
    assert len({json.loads(first[6:])["id"] for first, _ in streams}) == 1  # the saved one's pid

    starts = gateway.events("swap", **{"from": "stopped"})
    kinds = [{*each["steps"]} & {"save", "pull", "snapshot"} for each in starts]
    assert kinds == [{"save"}, {"pull"}, {"pull"}]
    assert len({each["node"] for each in starts}) == 3 and not gateway.events("notice")
    stores = [cluster.home / f"store{number}" for number in range(3)]
    assert [len(Store(each).snapshots()) for each in stores] == [1, 1, 1] and not files_in(disk)
    secret = s3.env["AWS_SECRET_ACCESS_KEY"].encode()
    assert not any(secret in path.read_bytes() for path in files_in(stores[0]))
    gateway.popen.terminate()
    assert gateway.popen.wait(100) == 0
