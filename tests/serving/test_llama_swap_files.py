"""Files in llama-swap's form load as they are, and what cannot be honoured is named."""

import math
import re

import pytest

from ckptscope.errors import Error
from ckptscope.serving import config

FILE = """\
healthCheckTimeout: 240
globalTTL: 60
unloadTimeout: 25
logLevel: debug
startPort: 9100
apiKeys: ["${env.FRONT_DOOR}"]
macros:
  weights: /srv/weights
  window: 2048
  launch: >
    sh --port ${PORT}
    -c ${window}
models:
  "writer":
    name: The writer
    macros: {window: 8192, warmth: 0.5}
    cmd: |
      ${launch}
      # -m ${gone}/old.gguf
      -m ${weights}/${MODEL_ID}.gguf
    proxy: http://localhost:${PORT}
    env: ["CUDA_VISIBLE_DEVICES=1,0", "OPTIONS=a=b"]
    aliases: [gpt-4o]
    ttl: -1
    concurrencyLimit: 0
    metadata: {window: "${window}", note: "at ${warmth}", tags: [a, true]}
    filters:
      stripParams: "top_k, top_p"
      setParams: {temperature: "${warmth}"}
      setParamsByID: {"${MODEL_ID}:terse": {max_tokens: 8}}
  boxed:
    cmd: sh run --name ${MODEL_ID} -p 9790:8080 image:97900
    cmdStop: sh stop ${MODEL_ID} ${PID}
    proxy: http://127.0.0.1:9790
    checkEndpoint: none
    useModelName: org/boxed
    concurrencyLimit: 2
    unlisted: true
    ttl: 0
groups:
  always: {persistent: true, swap: false, members: [boxed]}
hooks: {on_startup: {preload: [gpt-4o]}}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text):
        (tmp_path / "config.yaml").write_text(text)
        return config.load(tmp_path / "config.yaml", strict=True)

    monkeypatch.setenv("FRONT_DOOR", "secret")
    return load


def test_the_common_settings_become_ours(load):
    found = load(FILE)
    writer, boxed = found.models.values()
    assert found.api_keys == ("secret",) and "FRONT_DOOR" in writer.withheld
    assert " ".join(writer.cmd) == "sh --port ${PORT} -c 8192 -m /srv/weights/writer.gguf"
    assert (writer.gpus, writer.env, writer.title) == ((1, 0), {"OPTIONS": "a=b"}, "The writer")
    assert (writer.ttl, writer.start_timeout, writer.stop_timeout) == (60, 240, 25)
    assert (writer.concurrency, writer.preload, writer.priority) == (None, True, 0)
    assert writer.metadata == {"window": 8192, "note": "at 0.5", "tags": ["a", True]}
    assert (writer.strip_params, writer.set_params) == (("top_k", "top_p"), {"temperature": 0.5})
    assert writer.names == ("writer", "gpt-4o", "writer:terse")
    assert " ".join(boxed.cmd) == "sh run --name boxed -p ${PORT}:8080 image:97900"
    assert boxed.stop_cmd == ("sh", "stop", "boxed", "${PID}")
    assert (boxed.ready, boxed.served_as, boxed.concurrency) == ("", "org/boxed", 2)
    assert (boxed.ttl, boxed.unlisted, boxed.priority, boxed.preload) == (math.inf, True, 1, False)
    named = [re.search(r"line (\d+): .*?`(\w+)`", notice).groups() for notice in found.notices]
    assert named == [("4", "logLevel"), ("5", "startPort"), ("40", "groups")]


def test_all_that_cannot_be_honoured_is_named_at_once(load):
    text = FILE.replace("http://localhost:", "http://elsewhere:").replace("9790:8080", "1:2")
    text = text.replace("[gpt-4o]}}", "[nobody]}}").replace("stripParams", "renameParams")
    with pytest.raises(Error) as caught:
        load(text + "peers: {a: {}}\nprofiles: {b: {}}\nmatrix: {sets: {}}\napi_keys: [k]\n")
    stopping, harmless = str(caught.value).split("These would not stop it:")
    for words in ("`proxy`", "9790", "`renameParams`", "`nobody`", "`peers`", "`profiles`"):
        assert words in stopping
    assert "`apiKeys` and `api_keys`" in stopping
    assert "`matrix`" in harmless and "`logLevel`" in harmless
