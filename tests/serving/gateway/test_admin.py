"""Operating a running gateway, through its routes, its signal and `ckptscope models`."""

import json
import signal
import socket

import pytest

from ckptscope.checkpoint.host import procfs
from support.gateway import model
from support.standin import wait_for

CLIENT, ADMIN = {"X_Api_Key": "client-key"}, {"X_Api_Key": "admin-key"}
LEAKY = {"cmd": "sh -c 'echo token hunter2 refused; printf \"\\033[2J\"; exit 3' $${PORT}"}
ROUTES = [
    *(("POST", f"/admin/models/org/a/{action}") for action in ("load", "unload")),
    *(("GET", path) for path in ("/admin/models/org/a/log", "/admin/status")),
    ("POST", "/admin/reload"),
]


@pytest.fixture(scope="module")
def gateway(serve_for_module, api_model):
    models = {"org/a": model(aliases=["alias"]), "leaky": LEAKY, "api": api_model()}
    env = {"KEY": "client-key", "CKPTSCOPE_ADMIN_KEY": "admin-key"}
    gateway = serve_for_module(models, api_keys=["${KEY}"], env=env)
    gateway.headers = {"X-Api-Key": "admin-key"}
    return gateway


def models(gateway, *words, status=0, key="admin-key"):
    env = {"CKPTSCOPE_API_KEY": key}
    return gateway.world.ckptscope("models", *words, "--url", gateway.url, status=status, env=env)


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_the_admin_routes_take_only_their_own_key(gateway, method, path):
    gateway.ask(path, status=401, method=method, X_Api_Key="")
    assert (
        gateway.ask(path, None, 403, method=method, **CLIENT)["error"]["code"] == "admin_key_needed"
    )
    gateway.ask(path.replace("admin", "%61dmin"), None, 403, method=method, **CLIENT)
    gateway.ask(path, method=method, **ADMIN)


def test_no_key_reaches_a_server_and_no_log_a_client(gateway):
    for key in (CLIENT, ADMIN):
        assert "-key" not in json.dumps(gateway.ask("/upstream/org/a/", **key)).replace(
            "api-key", ""
        )
    told = [gateway.ask("/x", {"model": "leaky"}, 503, **CLIENT)]
    told += [gateway.ask(path, **CLIENT) for path in ("/status", "/v1/models", "/metrics")]
    assert "status 3" in told[0]["error"]["message"] and "hunter2" not in str(told)
    assert "hunter2" in gateway.ask("/admin/status")["models"]["leaky"]["log_tail"]
    printed = models(gateway, "log", "leaky").stdout
    assert "token hunter2 refused" in printed and "\x1b" not in printed


def test_a_model_is_loaded_listed_and_unloaded(gateway):
    assert models(gateway, "load", "alias").stdout == "org/a: running\n"
    pid = gateway.row("org/a")["pid"]
    assert models(gateway, "list").stdout.splitlines()[1].split()[:3] == ["org/a", "running", "1"]
    assert json.loads(models(gateway, "list", "--json").stdout)[0]["pid"] == pid
    done = json.loads(models(gateway, "unload", "org/a", "--json").stdout)
    assert done == {"model": "org/a", "state": "stopped"} and not procfs.stat(pid)


def test_the_command_says_what_went_wrong(gateway):
    assert "no model 'nobody'" in models(gateway, "load", "nobody", status=1).stderr
    assert "status 3" in models(gateway, "load", "leaky", status=1).stderr
    assert "CKPTSCOPE_ADMIN_KEY" in models(gateway, "reload", status=1, key="client-key").stderr
    assert "POST reload" in gateway.ask("/admin/models/org/a/load", status=404)["error"]["message"]
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for url, status, words in (
            (f"127.0.0.1:{unheard.getsockname()[1]}", 1, "Connection refused"),
            (f"{gateway.url}/upstream/api", 1, "no gateway of ours"),
            ("file:///x", 2, "not a URL"),
        ):
            env = {"CKPTSCOPE_ADMIN_KEY": "admin-key"}
            done = gateway.world.ckptscope("models", "list", "--url", url, status=status, env=env)
            assert words in done.stderr


def test_scraping_a_servers_metrics_does_not_load_it(gateway):
    gateway.ask("/admin/models/api/unload", b"")
    assert gateway.ask("/upstream/api/metrics", status=503)["error"]["code"] == "asleep"
    assert gateway.row("api")["state"] == "stopped"
    gateway.ask("/admin/models/api/load", b"")
    assert gateway.ask("/upstream/api/metrics")["path"] == "/metrics"


def test_a_reload_changes_names_and_keys_and_a_bad_file_nothing(serve, api_model):
    gateway = serve({"a": api_model(), "b": api_model()}, cors_origins=["*"])
    pid = gateway.ask("/x", {"model": "a"})["pid"]
    gateway.ask("/admin/reload", b"", 403, Origin="https://stranger.example")
    gateway.configure({"a": {"cmd": "no-such-program ${PORT}", "ttl": "soon"}}, api_keys=["new"])
    said = models(gateway, "reload", status=1).stderr
    assert "Nothing was changed" in said and "not a time" in said and "was not found" in said
    gateway.ask("/v1/models/b")
    gateway.configure({"a": api_model(aliases=["b"]), "c": api_model()}, api_keys=["new"])
    gateway.popen.send_signal(signal.SIGHUP)
    wait_for(lambda: gateway.events("reloaded"))
    gateway.ask("/admin/status", status=401)
    assert gateway.ask("/x", {"model": "b"}, X_Api_Key="new")["pid"] == pid
    assert models(gateway, "reload", key="new").stdout == "Reloaded: no model has changed\n"


def test_readiness_waits_for_the_pinned_models_and_health_does_not(serve, api_model, tmp_path):
    late = ["sh", "-c", f'until [ -e {tmp_path}/go ]; do sleep 0.05; done; exec "$@"', "sh"]
    gateway = serve({"a": api_model(cmd=late + api_model()["cmd"], pin=True)}, api_keys=["k"])
    assert gateway.ask("/health") == {"status": "ok"}
    assert gateway.ask("/ready", status=503) == {"status": "loading", "models": 1}
    (tmp_path / "go").touch()
    wait_for(lambda: gateway.open("/ready").status == 200)


def test_a_conversation_and_a_stored_response_stay_with_their_replica(serve, api_model):
    gateway = serve({"a": api_model(replicas=2)})
    wait_for(lambda: [one["state"] for one in gateway.row("a")["replicas"]] == ["running"] * 2)
    pids = set()
    for number in range(24):
        turns = [{"role": "user", "content": f"question {number}"}]
        made = gateway.ask("/v1/responses", {"model": "a", "input": turns})
        assert gateway.ask(f"/v1/responses/{made['id']}") == made
        assert gateway.ask("/x", {"model": "a", "messages": turns * 3})["pid"] == made["pid"]
        pids.add(made["pid"])
    assert len(pids) == 2
