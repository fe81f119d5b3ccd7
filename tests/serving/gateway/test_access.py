"""Keys, origins and host names."""

import base64
import json
from pathlib import Path

import pytest
from aiohttp.test_utils import make_mocked_request

from ckptscope.serving.config import Config
from ckptscope.serving.exchange import Rejected
from ckptscope.serving.gateway.access import Access

FRIEND, STRANGER = "http://localhost:5173", "https://stranger.example"
ASKS = {"Access_Control_Request_Method": "POST", "Access_Control_Request_Headers": "x-api-key"}
BODY = {"model": "a"}


@pytest.fixture(scope="module")
def keyless(serve_for_module, api_model):
    settings = {"cors_origins": [f"{FRIEND}/"], "allowed_hosts": ["llm.example"]}
    return serve_for_module({"a": api_model()}, **settings)


@pytest.fixture(scope="module")
def keyed(serve_for_module, api_model):
    settings = {"api_keys": ["${env.KEY}"], "cors_origins": [FRIEND], "env": {"KEY": "secret"}}
    return serve_for_module({"a": api_model()}, **settings)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"Origin": STRANGER}, "foreign_origin"),
        ({"Origin": "null"}, "foreign_origin"),
        ({"Origin": "http://127.0.0.1:1"}, "foreign_origin"),
        ({"Sec_Fetch_Site": "cross-site", "Sec_Fetch_Dest": "image"}, "foreign_origin"),
        ({"Host": "stranger.example", "Origin": "http://stranger.example"}, "foreign_host"),
        ({"Host": "localhost.stranger.example:8080"}, "foreign_host"),
        ({"Host": "stranger"}, "foreign_host"),
    ],
)
def test_without_a_key_another_sites_page_is_refused(keyless, headers, code):
    for path, body in (("/x", BODY), ("/upstream/a/", None), ("/status", None)):
        assert keyless.ask(path, body, 403, **headers)["error"]["code"] == code


def test_without_a_key_our_own_names_and_pages_are_served(keyless):
    for host in ("localhost:8080", "LOCALHOST.", "[::1]:8080", "llm.example"):
        keyless.ask("/x", BODY, Host=host, Origin=f"http://{host}")
    keyless.ask("/x", BODY, Origin="https://behind.a.proxy", Sec_Fetch_Site="same-origin")
    keyless.ask("/upstream/a/", Sec_Fetch_Site="cross-site", Sec_Fetch_Dest="document")


def test_beyond_loopback_the_names_of_a_private_network_are_ours_too():
    access = Access(Config(Path(), {}, listen=("0.0.0.0", 8080)))
    for host in ("gateway:8080", "gateway.team.svc.cluster.local", "192.0.2.1"):
        access.admit(make_mocked_request("POST", "/", {"Host": host}))
    with pytest.raises(Rejected, match="allowed_hosts"):
        access.admit(make_mocked_request("POST", "/", {"Host": "stranger.example"}))


def test_only_a_listed_origin_may_read_answers(keyless, keyed):
    for gateway in (keyless, keyed):
        with gateway.open("/x", method="OPTIONS", Origin=FRIEND, **ASKS) as response:
            assert response.status == 204
            assert response.headers["Access-Control-Allow-Origin"] == FRIEND
            assert response.headers["Access-Control-Allow-Headers"] == "x-api-key"
        gateway.ask("/x", None, 403, method="OPTIONS", Origin=STRANGER, **ASKS)
        for path, key in (("/upstream/a/", "secret"), ("/v1/models", "secret"), ("/x", "wrong")):
            with gateway.open(path, Origin=FRIEND, X_Api_Key=key) as response:
                assert response.headers.get_all("Access-Control-Allow-Origin") == [FRIEND]
    with keyed.open("/upstream/a/", Origin=STRANGER, X_Api_Key="secret") as response:
        assert response.status == 200 and "Access-Control-Allow-Origin" not in response.headers


def test_the_key_is_the_variables_value_in_any_of_its_headers(keyed):
    basic = f"Basic {base64.b64encode(b'anyone:secret').decode()}"
    keyed.ask("/x", BODY, 401, Authorization="Bearer ${env.KEY}")
    keyed.ask("/x", BODY, 401, Authorization="Basic \xe9")
    keyed.ask("/x", BODY, 401, Authorization=basic, Origin=STRANGER)
    for headers in ({"Authorization": basic}, {"Authorization": "Bearer x", "X_Api_Key": "secret"}):
        seen = json.dumps(keyed.ask("/x", BODY, Host="any.example", **headers))
        assert "secret" not in seen and basic not in seen
    with keyed.open("/upstream/a/", Accept="text/html") as response:
        assert response.headers["WWW-Authenticate"].startswith("Basic")
