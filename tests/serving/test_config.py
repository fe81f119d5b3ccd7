import math

import pytest

from ckptscope.errors import Error
from ckptscope.serving import config

HEAD = "models:\n  a:\n    cmd: run ${PORT}\n"


def load(tmp_path, text):
    (path := tmp_path / "m.yaml").write_bytes(text.encode("latin-1"))
    return config.load(path)


def test_defaults_anchors_variables_and_long_commands(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTS", "two words")
    monkeypatch.setenv("CKPTSCOPE_API_KEY", "k")
    text = """
listen: "[::1]:9"
defaults: {ttl: 5m, env: {A: 1}}
models:
  a: &a
    cmd: |
      run --port ${PORT} \\
        # a comment
        -m ${WEIGHTS} '$${KEPT} #'
    memory: 2GiB
  3.10: {<<: *a, ttl: 0, env: {B: no}, gpus: [1, 0]}
"""
    found = load(tmp_path, text)
    a, b = found.models["a"], found.models["3.10"]
    assert a.cmd == b.cmd == ("run", "--port", "${PORT}", "-m", "two words", "${KEPT} #")
    assert (a.ttl, a.ready, a.swap, a.env) == (300, "/health", "direct", {"A": "1"})
    assert (b.ttl, b.memory, b.gpus, b.env) == (math.inf, 2 << 30, (1, 0), {"A": "1", "B": "no"})
    assert (found.listen, found.api_keys) == (("::1", 9), ("k",))


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("", 1, "lists no `models`"),
        ("models: [a]", 1, "`name: value` lines"),
        ("models:\n  a:\n    ttl: 1", 2, "needs a `cmd`"),
        ("models:\n  a:\n    cmd:", 3, "missing"),
        ("models:\n  a:\n    cmd: run", 2, "must listen on ${PORT}"),
        ("models:\n  a:\n    cmd: run --port $PORT", 3, "Write ${PORT}"),
        ("models:\n  a:\n    cmd: [run, --port=$PORT]", 3, "Write ${PORT}"),
        ("models:\n  a:\n    cmd: run\n    env: {AT: ':$PORT'}", 4, "Write ${PORT}"),
        ("models:\n  a:\n    cmd: run '${PORT}", 3, "cannot be split"),
        ("models:\n  a:\n    cmd: run ${PORT} ${NOT_SET_}", 3, "${NOT_SET_} is not set"),
        ("models: &m\n  <<: *m", 1, "`name: value` lines"),
        (HEAD + "    tll: 3", 4, "Did you mean `ttl`?"),
        (HEAD + "    ttl: -3", 4, "not a time"),
        (HEAD + "    ttl: [3]", 4, "one value"),
        (HEAD + "    pin: maybe", 4, "neither true nor false"),
        (HEAD + "    memory: lots", 4, "not a size"),
        (HEAD + "    ready: health", 4, "not a path"),
        (HEAD + "    swap: fast", 4, "direct, staging and restart"),
        (HEAD + "    gpus: [0, 0]", 4, "twice"),
        (HEAD + "    env: {CUDA_VISIBLE_DEVICES: 1}", 4, "`gpus: [0, 1]`"),
        (HEAD + '    env: {A: "\\0"}', 4, "no program can be given"),
        (HEAD + "    snapshot: true", 2, "needs a `store`"),
        (HEAD + "    aliases: [a]", 2, "already names a model"),
        (HEAD + "  a:\n    cmd: again", 4, "given twice"),
        (HEAD + "listen: 80a", 4, "not an address"),
        (HEAD + "max_queue: 0", 4, "1 or more"),
        (HEAD + "api_keys: ['']", 4, "missing"),
        (HEAD + "\tttl: 1", 4, "not YAML"),
        (HEAD + "# \xff", 4, "not text"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, text, line, words):
    with pytest.raises(Error) as caught:
        load(tmp_path, text)
    assert f"m.yaml, line {line}: " in str(caught.value) and words in str(caught.value)
