"""The two engines as they come. benchmarks/engines/real_engines.py says how to name them."""

import json
import re
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from cold_start import Bench
from real_engines import KINDS, OFFLINE, RUN_DIRECT, Client, Engine, command, given_command, prompt

from ckptscope import Job, Process
from ckptscope.serving.machine import gpus
from support.gateway import Gateway, kill_servers
from support.snapshots import Snapshots, needs_criu
from support.standin import CKPTSCOPE

CACHE_GIB = 2
WITH_PLUGIN = (*RUN_DIRECT[:-1], "--cache-plugin", "--")
ERRORS = re.compile(r"^.*(Traceback|ERROR|Error\b|Exception|\bE\d{4} |\[E\d).*$", re.M)

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


def need(kind):
    if not given_command(kind):
        pytest.skip(f"needs {kind}: set CKPTSCOPE_TEST_{kind.upper()}")


@pytest.fixture(scope="module", params=KINDS)
def engine(request):
    need(request.param)
    with (
        tempfile.TemporaryDirectory(dir="/var/tmp") as folder,
        closing(Engine(request.param, Path(folder, "log"), CACHE_GIB, WITH_PLUGIN)) as engine,
    ):
        print(f"{engine.kind} gave its first token after {engine.await_first_token():.1f} s")
        engine.use_cache(CACHE_GIB)
        engine.expected = engine.answer()
        assert engine.answer() == engine.expected
        yield engine
        print(*(found[0] for found in ERRORS.finditer(engine.log.read_text())), sep="\n")


def drive(gpu, engine, *words):
    began = time.monotonic()
    gpu.ckptscope(*words, "--tree", "--pid", engine.pid)
    print(engine.kind, *words[:2], f"{time.monotonic() - began:.2f} s")


def test_the_doctor_finds_the_shim_in_every_process(gpu, engine):
    done = gpu.run([*CKPTSCOPE, "doctor", "--json", "--pid", engine.pid])
    findings = json.loads(done.stdout)
    print(*(each for each in findings if each["level"] != "ok"), sep="\n")
    about_shim = [each for each in findings if each["check"] in ("accelerator", "guard", "direct")]
    assert len(about_shim) == 3 * len(Job([engine.pid], tree=True).pids) > 3
    assert {each["level"] for each in about_shim} == {"ok"} and done.returncode == 0


def test_it_is_suspended_parked_and_stored(gpu, engine, disk):
    for flags in ([], ["--keep-context"], ["--store", disk]):
        drive(gpu, engine, "suspend", *flags)
        expected = "parked" if flags == ["--keep-context"] else "checkpointed"
        assert Job([engine.pid], tree=True).state() == expected
        drive(gpu, engine, "resume")
        assert engine.answer() == engine.expected


def test_its_cache_is_kept_or_dropped_as_asked(gpu, engine):
    job, long = Job([engine.pid], tree=True), prompt(7, 4000)
    for drops in (False, True):
        engine.cached_tokens(long)
        drive(gpu, engine, "suspend", "--keep-context", "--free", "3GiB", *["--drop-cache"] * drops)
        left = [Process(pid).status().direct for pid in job.pids]
        assert 3 <= sum(each.away_bytes for each in left) / 2**30 < 3.6
        dropped = sum(each.phases["checkpoint"].dropped_bytes for each in left) / 2**30
        assert dropped > 0.9 * CACHE_GIB if drops else not dropped, left
        drive(gpu, engine, "resume")
        assert (engine.cached_tokens(long) < 3900) == drops and engine.answer() == engine.expected


def test_no_stream_fails_in_50_cycles_and_50_parks(engine):
    job = Job([engine.pid], tree=True)
    with engine.streaming(8) as finished:
        for number in range(100):
            job.suspend(keep_context=bool(number % 2), free="5GiB" if number % 4 == 1 else None)
            job.resume()
            time.sleep(0.05)
    print(f"{engine.kind} finished {sum(finished)} streams meanwhile")
    assert all(finished) and engine.answer() == engine.expected


@needs_criu
def test_a_replica_serves_varied_requests(gpu, engine):
    with closing(Snapshots(gpu, engine.log.parent)) as snapshot:
        print(snapshot("save", "s", "--pid", engine.pid, "--stop"))
        engine.popen.wait()
        began = time.monotonic()
        print(snapshot.start("s")["seconds"])
        engine.complete([100], 1)
        print(
            f"{engine.kind}'s replica gave its first token after {time.monotonic() - began:.2f} s"
        )
        assert engine.answer() == engine.expected
        engine.varied_requests(200)
        assert not [found[0] for found in ERRORS.finditer(snapshot.log.read_text())]
        assert "200" in snapshot.log.read_text()


@needs_criu
@pytest.mark.parametrize("part", ["warm", "replicas", "remote"])
def test_its_snapshot_gives_the_same_answers(engine, part):
    bench = Bench(engine.kind, engine.log.parent, CACHE_GIB)
    if not (bench.store / "snapshots" / "s").exists():
        pytest.skip("needs the snapshot that the test before it saves")
    bench.port, bench.expected = engine.port, engine.expected
    getattr(bench, part)()


def test_they_take_turns_behind_the_gateway(gpu, tmp_path):
    gpu.folder, gpu.env = tmp_path, gpu.env | OFFLINE
    over_half = int(0.55 * gpus.total(gpus.visible()[0]))
    cache_gib, models = over_half // 2**30 - 17, {}
    for kind in KINDS:
        need(kind)
        words = command(kind, "${PORT}", cache_gib, kind, graphs=True)
        models[kind] = {"cmd": words, "memory": f"{over_half}", "start_timeout": 300}
    try:
        gateway = Gateway(gpu, models)
        clients, expected = [Client(gateway.url, kind) for kind in KINDS], []
        for client in clients:
            client.use_cache(4)
            expected.append(client.answer())
        with clients[0].streaming(2) as first, clients[1].streaming(2) as second:
            time.sleep(8)
        for _ in range(3):
            assert [client.answer() for client in clients] == expected
        for swap in gateway.events("swap", to="running")[-4:]:
            print(f"{swap['model']} from {swap['from']}: the request waited {swap['waited_s']} s")
        assert all(first + second) and len(gateway.events("swap", **{"from": "stopped"})) == 2
        assert len(gateway.events("swap", **{"from": "parked"})) > 5
        assert not gateway.events("notice")
    finally:
        print(gateway.log.read_text()[-1500:])
        gpu.close()
        kill_servers(tmp_path)
