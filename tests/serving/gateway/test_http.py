"""The endpoint, in front of servers that use no GPU."""

import errno
import gzip
import http.client
import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from ckptscope.checkpoint.host import procfs
from ckptscope.errors import Error
from ckptscope.serving.config import Config
from ckptscope.serving.listening import check_exposure
from support.gateway import model, text_of
from support.standin import MIB, wait_for

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def gateway(serve_for_module):
    models = {
        "a": model(aliases=["alias"], env={"WHERE": "at ${PORT}"}),
        "org/b": model(served_as="inner"),
        "broken": {"cmd": "sh -c 'echo no weights on $PORT; exit 3'"},
        "missing": {"cmd": "no-such-program ${PORT}"},
        "lost": model(cwd="/no/such/folder"),
        "mute": {"cmd": "sh -c 'sleep 100 # $PORT'", "start_timeout": 0.3},
        "brief": model(ttl=0.1),
    }
    gateway = serve_for_module(models, max_body="1MiB", env={"CKPTSCOPE_API_KEY": "secret"})
    gateway.headers = {"Authorization": "Bearer secret"}
    return gateway


def test_it_says_that_nothing_is_swapped_without_a_gpu(gateway):
    assert any("nothing is being swapped" in each["message"] for each in gateway.events("notice"))
    gateway.chat("brief")
    wait_for(lambda: gateway.events("swap", model="brief", to="stopped", why="idle"))
    gateway.chat("brief")


def test_models_are_listed_and_found_by_name_or_alias(gateway):
    listed = [entry["id"] for entry in gateway.ask("/v1/models")["data"]]
    assert listed[:3] == ["a", "alias", "org/b"]
    assert gateway.ask("/v1/models/org/b")["id"] == "org/b"
    answers = [gateway.ask(CHAT, {"model": name}) for name in listed[:3]]
    assert [answer["model"] for answer in answers] == ["a", "a", "inner"]
    assert answers[0]["id"] == answers[1]["id"] != answers[2]["id"]


def test_the_prefix_passes_anything_on_as_it_is(gateway):
    seen = gateway.ask("/upstream/org/b/x%2Fy/?q=a%20b&r", b"\xff\0", method="PUT", X_Mine="1")
    assert (seen["method"], seen["path"], seen["body"]) == ("PUT", "/x%2Fy/?q=a%20b&r", "\xff\0")
    assert seen["headers"]["X-Mine"] == "1" and "secret" not in json.dumps(seen)
    assert gateway.ask("/upstream/a/two%0Alines")["path"] == "/two%0Alines"
    env = gateway.ask("/upstream/a/")["env"]
    assert env["WHERE"] == f"at {gateway.row('a')['port']}" and env["CKPTSCOPE_DIRECT"] == "1"


def test_forms_queries_and_compressed_bodies_name_their_model(gateway):
    form = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\na\r\n--x--\r\n'
    seen = gateway.ask("/v1/audio/x", form, Content_Type="multipart/form-data; boundary=x")
    assert seen["body"] == form.decode()
    encoded = "application/x-www-form-urlencoded"  # which curl also says of JSON
    for body in (b"x=1&model=%61", b'{"model": "a", "x": "&model=nobody&"}'):
        assert gateway.ask("/x", body, Content_Type=encoded)["body"] == body.decode()
    assert gateway.ask("/props?model=a")["path"] == "/props?model=a"
    packed = gzip.compress(b'{"model": "a"}')
    assert (
        gateway.ask("/v1/embeddings", packed, Content_Encoding="gzip")["body"] == '{"model": "a"}'
    )


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (CHAT, {"model": "nobody"}, 404, "There are: a, alias"),
        ("/upstream/nobody/x", None, 404, "no model 'nobody'"),
        ("/v1/models/nobody", None, 404, "no model 'nobody'"),
        ("/elsewhere", None, 404, "Name a model"),
        (CHAT, {"model": ["a"]}, 400, "Name a model"),
        (CHAT, b"[]", 400, "Name a model"),
        (CHAT, b"{\xff", 400, "not JSON"),
        (CHAT, b"[" * 100_000, 400, "not JSON"),
        (CHAT, bytes(MIB + 1), 413, "max_body"),
        (CHAT, [bytes(MIB), b"in chunks"], 413, "max_body"),
        (CHAT, {"model": "broken"}, 503, "status 3. Its log"),
        (CHAT, {"model": "missing"}, 503, "no-such-program: it was not found"),
        (CHAT, {"model": "lost"}, 503, "Its `cwd`, /no/such/folder, is not a folder"),
        (CHAT, {"model": "mute"}, 503, "/health did not give 200 within 0.3 s"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_request_that_cannot_be_served_is_told_why(gateway, path, body, status, words):
    assert words in gateway.ask(path, body, status)["error"]["message"]


def test_a_damaged_body_is_refused_and_logged_as_json(gateway):
    assert "damaged" in gateway.ask(CHAT, b"xx", 400, Content_Encoding="gzip")["error"]["message"]
    with gateway.open(CHAT, b"", Content_Length="none") as response:
        assert response.status == 400
    wait_for(lambda: gateway.events("http_error"))


def test_all_but_health_and_the_page_needs_the_key(gateway):
    for path in ("/v1/models", "/metrics", "/status", "/upstream/a/"):
        error = gateway.ask(path, status=401, Authorization="Bearer s\xe9cret")["error"]
        assert error["code"] == "invalid_api_key"
    assert gateway.ask("/health", Authorization="") == {"status": "ok"}
    assert gateway.ask("/status", Authorization="", X_Api_Key="secret")["version"] == 1


def test_only_loopback_goes_without_a_key_or_a_waiver():
    plain, keyed = Config(Path(), {}), Config(Path(), {}, api_keys=("k",))
    for address in ("0.0.0.0", "::", "192.0.2.1"):
        with pytest.raises(Error, match="without an API key"):
            check_exposure(address, plain, no_auth=False)
        check_exposure(address, plain, no_auth=True)
        check_exposure(address, keyed, no_auth=False)
    check_exposure("::1", plain, no_auth=False)


def test_a_clients_hangup_reaches_the_server(gateway):
    before = gateway.ask("/upstream/a/")["hangups"]
    with gateway.stream("a", max_tokens=10**6, pause=0.01) as response:
        assert response.readline().startswith(b"data: ")
    wait_for(lambda: gateway.ask("/upstream/a/")["hangups"] > before)
    wait_for(lambda: gateway.row("a")["in_flight"] == 0)


def test_256_streams_are_open_at_once(gateway, tmp_path):
    responses = [gateway.stream("a", hold=str(tmp_path / "go")) for _ in range(256)]
    firsts = [response.readline() for response in responses]
    assert gateway.row("a")["in_flight"] == 256
    (tmp_path / "go").touch()
    texts = {text_of(first + r.read()) for first, r in zip(firsts, responses, strict=True)}
    assert texts == {"ok ok ok "}


def test_a_client_that_does_not_read_slows_the_server_and_fills_no_memory(gateway):
    def sent():
        time.sleep(0.1)
        return gateway.ask("/upstream/a/")["sent"]

    before, memory = sent(), procfs.memory_bytes(gateway.popen.pid, "RssAnon")
    with gateway.stream("a", max_tokens=10_000, repeat=30_000):  # 900 MB
        wait_for(lambda: before < sent() == sent())
        assert sent() - before < 64 * MIB
        assert procfs.memory_bytes(gateway.popen.pid, "RssAnon") - memory < 16 * MIB


def test_the_metrics_count_requests_and_starts(gateway):
    def value(name, **labels):
        families = text_string_to_metric_families(gateway.ask("/metrics").decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels == labels)

    before = value("ckptscope_requests_total", model="org/b", status="200")
    gateway.chat("org/b")
    wait_for(lambda: value("ckptscope_requests_total", model="org/b", status="200") > before)
    assert value("ckptscope_model_state", model="org/b", state="running") == 1
    move = {"model": "org/b", "from": "stopped", "to": "running"}
    assert value("ckptscope_swap_seconds_count", **move) == 1


def test_a_second_gateway_is_refused_the_same_file_or_port(gateway):
    serve = ["serve", gateway.file, "--listen"]
    done = gateway.world.ckptscope(*serve, "127.0.0.1:0", status=1, env=gateway.env)
    assert "being served already" in done.stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = gateway.world.ckptscope(*serve, f":{taken.getsockname()[1]}", status=1)
    assert "Address already in use. Choose another" in done.stderr


def test_a_full_queue_gives_429_and_a_long_wait_503(serve, tmp_path):
    gateway = serve({"a": model(concurrency=1, preload=True)}, max_queue=1, max_wait=2)
    wait_for(lambda: gateway.row("a")["state"] == "running")
    with gateway.stream("a", hold=str(tmp_path / "never")), ThreadPoolExecutor() as pool:
        waiting = pool.submit(gateway.ask, CHAT, {"model": "a"}, 503)
        wait_for(lambda: gateway.row("a")["waiting"] == 1)
        with gateway.stream("a") as refused:
            assert refused.status == 429 and refused.headers["Retry-After"] == "1"
        assert waiting.result()["error"]["code"] == "timeout"
        assert gateway.row("a")["waiting"] == 0


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED


def test_a_crash_breaks_only_the_stream_and_sigterm_drains(serve, tmp_path):
    gateway, go = serve({"a": model()}), tmp_path / "go"
    with gateway.stream("a", hold=str(go)) as response:
        response.readline()
        killed = gateway.row("a")
        gateway.world.run(["kill", "-9", killed["pid"]])
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()
    # A dying server's port outlasts its connections by a moment, and a request there is in flight.
    wait_for(lambda: is_closed(killed["port"]))
    with gateway.stream("a", hold=str(go)) as response:
        assert response.status == 200
        first, pid = response.readline(), gateway.row("a")["pid"]
        assert "by signal 9" in gateway.events("crash")[0]["error"]
        gateway.popen.send_signal(signal.SIGTERM)
        wait_for(lambda: gateway.events("draining", requests=1))
        assert gateway.ask("/health", status=503) == {"status": "draining"}
        assert gateway.ask(CHAT, {"model": "a"}, 503)["error"]["code"] == "draining"
        go.touch()
        assert text_of(first + response.read()) == "ok ok ok "
    assert gateway.popen.wait(30) == 0 and not procfs.stat(pid)
