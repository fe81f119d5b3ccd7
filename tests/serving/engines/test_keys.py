"""The key that guards a server's own port."""

import json
import stat
import sys
from pathlib import Path

import pytest

from ckptscope.serving.config import Model
from ckptscope.serving.engines.keys import RANDOM_KEY, KeySetup, choose
from support.gateway import SERVER, model


@pytest.fixture
def setup_of(tmp_path):
    def setup(command, env=None, file=tmp_path / "key.yaml", **settings):
        return choose(Model("a", tuple(command.split()), **settings), env or {}, file)

    return setup


@pytest.mark.parametrize(
    "command",
    [
        "vllm serve x",
        "python3.12 -u -m vllm.entrypoints.cli.main serve --model x",
        "python -m sglang.launch_server",
    ],
)
def test_a_random_key_is_in_no_argument_and_no_variable(setup_of, command):
    key, (flag, file), variables = setup_of(command)
    assert flag == "--config" and json.loads(Path(file).read_text()) == {"api-key": key}
    assert stat.S_IMODE(Path(file).stat().st_mode) == 0o600 and not variables
    assert RANDOM_KEY.fullmatch(key) and key != setup_of(command).key


@pytest.mark.parametrize(
    ("command", "variable", "folder"),
    [
        ("/opt/bin/llama-server -m x", "LLAMA_API_KEY", "."),
        ("vllm serve x --config mine.yaml", "VLLM_API_KEY", "."),
        ("vllm serve --port 1 x", "VLLM_API_KEY", "."),
        ("vllm serve x", "VLLM_API_KEY", "missing"),
        ("python -m sglang.launch_server --config=mine.yaml", None, "."),
    ],
)
def test_without_a_file_it_still_gets_one(setup_of, tmp_path, command, variable, folder):
    key, words, variables = setup_of(command, file=tmp_path / folder / "key.yaml")
    assert RANDOM_KEY.fullmatch(key) and variables == ({variable: key} if variable else {})
    assert words == (() if variable else (f"--api-key={key}",))


def test_no_key_is_forced_on_an_engine_that_has_one_or_is_unknown(setup_of):
    assert setup_of("vllm serve x --api-key k", api_key="k") == KeySetup("k")
    assert setup_of("vllm serve x", {"VLLM_API_KEY": "k"}) == KeySetup()
    assert setup_of("vllm serve x", api_key="") == setup_of("sh vllm.sh") == KeySetup()


def test_the_file_lasts_only_for_the_start(world, serve, tmp_path):
    script = tmp_path / "vllm"
    script.write_text(
        "import json, os, sys\n"
        "os.environ['WANTS_KEY'] = json.load(open(sys.argv[-1]))['api-key']\n"
        "os.execv(sys.argv[1], sys.argv[1:-2])\n"
    )
    failing = [sys.executable, str(script), "/missing", "${PORT}"]
    gateway = serve({"a": {"cmd": [sys.executable, str(script), *SERVER]}, "b": {"cmd": failing}})
    seen = gateway.ask("/upstream/a/")["headers"]["Authorization"]
    assert RANDOM_KEY.fullmatch(seen.removeprefix("Bearer "))
    gateway.ask("/upstream/b/", status=503)
    left = {path.suffix for path in world.folder.rglob("serve/*/*")}
    assert ".json" in left and ".yaml" not in left


def test_a_server_gets_its_own_key_in_place_of_the_clients(serve):
    guarded = model(env={"WANTS_KEY": "inner"}, api_key="inner")
    gateway = serve({"a": guarded}, api_keys=["outer"])
    seen = gateway.ask("/upstream/a/", Authorization="Bearer outer")["headers"]
    assert seen["Authorization"] == "Bearer inner"
    gateway.ask("/upstream/a/", status=401, Authorization="Bearer inner")
