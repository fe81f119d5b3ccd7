import json
import math
import pickle
import re

import pytest

from ckptscope.errors import Error
from ckptscope.serving import config

HEAD = "models:\n  a:\n    cmd: run ${PORT}\n"
CMD = "models:\n  a:\n    cmd: "


def load(tmp_path, text, **options):
    (path := tmp_path / "m.yaml").write_bytes(text.encode(errors="surrogateescape"))
    return config.load(path, **options)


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
        ("models: &m\n  <<: *m", 1, "contains itself"),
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
        (HEAD + "\tttl: 1", 4, "not tabs"),
        (HEAD + "    ttl:\xa01\n    pin: true", 5, "no-break space"),
        ("```yaml\n" + HEAD, 1, "fence"),
        (HEAD + "api_keys: [\u201csecret\u201d]", 4, "typeset quotes"),
        (HEAD + "    aliases: [gpt\xa04]", 4, "special space"),
        (HEAD + "# \udcff", 4, "not text"),
        (HEAD + "    memory: 24", 4, "as in 24MiB or 24GiB"),
        (HEAD + "host_ram: 64000", 4, "Give its unit"),
        (HEAD + "max_body: 32", 4, "Give its unit"),
        (HEAD + "    memory: 8GiB\n    gpus: 0", 5, "`gpus: [0]` for the first"),
        (CMD + "llama-server --port ${PORT} -ngl 99\n    gpus: 0", 4, "hides every GPU"),
        (CMD + "vllm serve --port ${PORT}\n    gpus: 0", 4, "hides every GPU"),
        (CMD + "run ${PORT} ${my-flags}", 3, "${my-flags} is not set"),
        (CMD + "run ${PORT} ${A:-b}", 3, "${A:-b} is not set"),
        (CMD + "run ${PORT} ${PID}", 3, "${PID} is not set"),
        (CMD + "run ${PORT} -m $HOME/x", 3, "Write ${HOME}"),
        (CMD + "run ${PORT} > log", 3, "no shell runs"),
        (CMD + "cd x && run ${PORT}", 3, "no shell runs"),
        (CMD + "run ${PORT} -t $(nproc)", 3, "no shell runs"),
        (CMD + '"run ${PORT} --stop ###"', 3, "a comment or a word"),
        (CMD + '"run \\u2013port ${PORT}"', 3, "typeset"),
        (HEAD + "    aliases: ['${name}']", 4, "${name} is not set"),
        (HEAD + "    aliases: b, c", 4, "Write [b, c]"),
        (HEAD + "    adapters: [a]", 2, "both an adapter"),
        (HEAD + "    replicas: 0", 4, "1 or more"),
        (HEAD + "    replicas: {min: 3, max: 2}", 4, "3 or more"),
        (HEAD + "    replicas: {mn: 1, max: 2}", 4, "{min: 1, max: 4}"),
        (HEAD + "    replicas: 9999", 4, "at most"),
        (HEAD + "    set_params: {model: b}", 2, "Use `served_as`"),
        (HEAD + "    withheld: []", 4, "no setting"),
        (HEAD + "cors_origins: [chat.example.com]", 4, "not an origin"),
        (HEAD + "listen: http://localhost:80", 4, "not an address"),
        (HEAD + "    ttl: ${a}\nmacros: {a: '${b}', b: '${a}'}", 4, "uses itself"),
        (HEAD + "macros: {PORT: 1}", 4, "cannot name a macro"),
    ],
)
def test_a_mistake_names_its_line(tmp_path, text, line, words):
    with pytest.raises(Error) as caught:
        load(tmp_path, text)
    assert f"m.yaml, line {line}: " in str(caught.value) and words in str(caught.value)


def mistakes(tmp_path, text, **options):
    with pytest.raises(Error) as caught:
        load(tmp_path, text, **options)
    return str(caught.value).partition("These would not stop it")[0]


def lines_of(message):
    return [int(line) for line in re.findall(r"m\.yaml, line (\d+): ", message)]


def test_every_mistake_is_told_at_once_and_only_once(tmp_path):
    text = """\
lisen: 1
defaults: {ttl: soon}
models:
  a:
    cmd: sh ${PORT} ${NOT_SET_} ${NOR_THIS_}
    memory: 24
    snapshot: true
  b:
    cmd: no-such-program ${PORT}
    aliases: [a]
  c: {cmd: sh, cwd: /no/such/folder}
"""
    assert lines_of(mistakes(tmp_path, text, strict=True)) == [1, 2, 4, 5, 5, 6, 8, 9, 11, 11]


def test_a_missing_program_stops_only_a_check_or_a_change(tmp_path):
    first = load(tmp_path, HEAD)
    assert "line 3: Cannot run run: it was not found" in first.notices[0]
    assert load(tmp_path, HEAD + "    ttl: 1", previous=first).models["a"].ttl == 1
    assert "Cannot run rnu" in mistakes(tmp_path, CMD + "rnu ${PORT}", previous=first)
    assert "put A under `env`" in mistakes(tmp_path, CMD + "A=1 sh ${PORT}", strict=True)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (">\n      run ${PORT}\n      # don't --ctx 4096\n      --ctx 512", ["--ctx", "512"]),
        (">-\n      # first\n      run ${PORT}  # was 1\n      --ctx 512", ["--ctx", "512"]),
        (">\n      run ${PORT} \\\n      --ctx 512", ["--ctx", "512"]),
        (">\n      run ${PORT} 'a\n      b' # c", ["a b"]),
        ("|\n      run ${PORT} --ctx 512  # it's ${old}\n      #--x\n", ["--ctx", "512"]),
        ("|\n      run ${PORT} \\  \n      a#b '# c' \"|\"", ["a#b", "# c", "|"]),
        ("run ${PORT} ~/x --m=~/y a~/z", ["/home/me/x", "--m=/home/me/y", "a~/z"]),
        ("[run, '${PORT}', ~/x, $$HOME, '>', 1.10]", ["/home/me/x", "$HOME", ">", "1.10"]),
        ("run ${PORT} ${env.TWO} ${TWO}", ["a", "${b}", "a ${b}"]),
        ("run ${PORT} ${flags}/${MODEL_ID}", ["-c", "4096", "-m", "/home/me/a"]),
    ],
)
def test_a_command_means_what_it_would_to_a_shell(tmp_path, monkeypatch, written, meant):
    monkeypatch.setenv("HOME", "/home/me")
    monkeypatch.setenv("TWO", "a ${b}")
    macros = "macros:\n  n: 4096\n  flags: >\n    -c ${n}  # or less\n    -m ~\n"
    assert load(tmp_path, macros + CMD + written).models["a"].cmd == ("run", "${PORT}", *meant)


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("1h30m", 5400), ("1d", 86400), ("1h 5 min", 3900), ("250ms", 0.25), ("never", math.inf)],
)
def test_times(tmp_path, written, seconds):
    assert load(tmp_path, f"{HEAD}    ttl: {written}").models["a"].ttl == seconds


@pytest.mark.parametrize("setting", ["api_keys: ", "admin_keys: ", "apiKeys: ", "    api_key: "])
@pytest.mark.parametrize(
    "written",
    [
        *("$KEY", "$${KEY}", "${UNSET_}", "${env.UNSET_}", "${KEY:-x}", "${KEY", "${ KEY }"),
        *("$(cat key)", "'{{ key }}'", "'%KEY%'", "<your key>", "!ENV KEY", "$env:KEY"),
        *("${BLANK}", "${INDIRECT}", "", "true"),
    ],
)
def test_a_placeholder_never_becomes_a_key(tmp_path, monkeypatch, setting, written):
    for name, value in {"KEY": "secret", "BLANK": " ", "INDIRECT": "$(KEY)"}.items():
        monkeypatch.setenv(name, value)
    message = mistakes(tmp_path, HEAD + setting + written)
    assert lines_of(message) == [4] and "secret" not in message.partition("line 4")[2]


def test_keys_come_from_variables_that_other_servers_do_not_inherit(tmp_path, monkeypatch):
    for name in "ABC":
        monkeypatch.setenv(name, f"key-{name}\n")
    text = "api_keys: ['${env.A}', '$2b$1']\nadmin_keys: ${m}\nmacros: {m: '${B}'}\n"
    found = load(tmp_path, text + HEAD + "    api_key: ${C}\n  b: {cmd: 'x ${PORT}', api_key: no}")
    a, b = found.models.values()
    assert (found.api_keys, found.admin_keys) == (("key-A", "$2b$1"), ("key-B",))
    assert (a.api_key, b.api_key) == ("key-C", "")
    assert a.withheld == {"A", "B", "CKPTSCOPE_API_KEY", "CKPTSCOPE_ADMIN_KEY"}
    assert b.withheld == a.withheld | {"C"}
    assert "key-" not in repr(found) and b"key-A" not in pickle.dumps(found.without_keys())
    monkeypatch.setenv("CKPTSCOPE_API_KEY", "${KEY}")
    assert "CKPTSCOPE_API_KEY is blank, or a placeholder" in mistakes(tmp_path, HEAD)


def test_a_file_keeps_the_fingerprint_that_its_records_and_snapshots_have(tmp_path):
    text = "models:\n  a: {cmd: 'server ${PORT}', env: {A: 1}, cwd: /srv, timeout: 5, replicas: 2}"
    model = load(tmp_path, text).models["a"]
    assert (model.fingerprint, model.replicas) == ("75f3db0adf5d6bd2", (2, 2))


def test_files_that_expand_without_end_are_refused(tmp_path):
    merges = [f"x-{n}: &m{n} {{<<: [{', '.join([f'*m{n - 1}'] * 9)}]}}" for n in range(1, 15)]
    assert "aliases expand" in mistakes(tmp_path, "\n".join(["x-0: &m0 {a: 1}", *merges, HEAD]))
    macros = "".join(f"  m{n}: {f'${{m{n - 1}}}' * 9}\n" for n in range(1, 30))
    assert "macros expand" in mistakes(tmp_path, f"macros:\n  m0: x\n{macros}{CMD}${{m29}}")
    assert "nested too deeply" in mistakes(tmp_path, "a: " + "[" * 500 + "]" * 500)
    assert "is larger than" in mistakes(tmp_path, "#" * (3 << 20))


def test_the_schema_accepts_a_good_file_and_refuses_a_bad_one(world):
    from jsonschema import Draft202012Validator

    schema = json.loads(world.ckptscope("serve", "--schema").stdout, parse_constant=pytest.fail)
    Draft202012Validator.check_schema(schema)
    fits = Draft202012Validator(schema).is_valid
    model = {"cmd": ["x"], "ttl": "5m", "replicas": {"max": 2}, "gpus": [0], "macros": {"a": 1}}
    assert fits({"models": {"a": model}, "defaults": {"pin": True}, "api_keys": ["k"], "x-a": 1})
    for wrong in ({"tll": 1}, {"swap": "fast"}, {"pin": "maybe"}, {"withheld": []}):
        assert not fits({"models": {"a": model | wrong}})
    assert not fits({})
    assert all(each["description"] for each in schema["$defs"]["Model"]["properties"].values())
