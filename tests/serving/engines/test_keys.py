"""The key that guards a server's own port."""

import pytest

from ckptscope.serving.config import Model
from ckptscope.serving.engines.keys import RANDOM_KEY, KeySetup, choose
from support.gateway import model


def setup_of(command, env=None, **settings):
    return choose(Model("a", tuple(command.split()), **settings), env or {})


@pytest.mark.parametrize(
    ("command", "variable"),
    [
        ("/opt/bin/llama-server -m x", "LLAMA_API_KEY"),
        ("vllm serve x", "VLLM_API_KEY"),
        ("python3.12 -u -m vllm.entrypoints.cli.main serve x", "VLLM_API_KEY"),
        ("python -m sglang.launch_server", None),
    ],
)
def test_a_known_engine_gets_a_random_key(command, variable):
    key, words, variables = setup_of(command)
    assert RANDOM_KEY.fullmatch(key) and key != setup_of(command).key
    assert variables == ({variable: key} if variable else {})
    assert words == (() if variable else (f"--api-key={key}",))


def test_no_key_is_forced_on_an_engine_that_has_one_or_is_unknown():
    assert setup_of("vllm serve x --api-key k", api_key="k") == KeySetup("k")
    assert setup_of("vllm serve x", {"VLLM_API_KEY": "k"}) == KeySetup()
    assert setup_of("vllm serve x", api_key="") == setup_of("sh vllm.sh") == KeySetup()


def test_a_server_gets_its_own_key_in_place_of_the_clients(serve):
    guarded = model(env={"WANTS_KEY": "inner"}, api_key="inner")
    gateway = serve({"a": guarded}, api_keys=["outer"])
    seen = gateway.ask("/upstream/a/", Authorization="Bearer outer")["headers"]
    assert seen["Authorization"] == "Bearer inner"
    gateway.ask("/upstream/a/", status=401, Authorization="Bearer inner")
