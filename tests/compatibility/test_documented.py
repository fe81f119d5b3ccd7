"""Whatever the manual of release 0.2.0 shows still works, or the changelog says what to do."""

import argparse
import inspect
import re
import shlex
from importlib import import_module

import pytest

import ckptscope
from ckptscope.checkpoint.shim import channel
from ckptscope.text import GIB, MIB, parse_size
from support import release
from support.standin import CKPTSCOPE, ROOT

UPGRADING = (ROOT / "CHANGELOG.md").read_text().partition("To upgrade")[2].partition("\n#")[0]
SHELL_ENDS = re.compile(r"\s(?:[|&>#]|2>|&&)|;|\)\s*$")


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    folder = release.unpack(tmp_path_factory.mktemp("manual"), "README.md", "docs", "examples")
    pages = (path for path in folder.rglob("*") if path.suffix in (".md", ".yaml"))
    return {str(page.relative_to(folder)): page.read_text() for page in pages}


def check(names, works, at_least):
    """`at_least` shows that the names were found in the manual."""
    assert len(names := set(names)) >= at_least
    assert [
        name for name in sorted(names) if not works(name) and f"`{name}`" not in UPGRADING
    ] == []


def blocks(manual, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", "\n".join(manual.values()), re.M | re.S)
    return [text for language, text in fenced if language in languages]


def parser_of(command, *actions):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    import_module(f"ckptscope.cli.commands.{command}").configure(parser)
    for action in actions:
        (group,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
        parser = group.choices[action]
    return parser


def test_every_command_and_flag(manual):
    shown = []
    for section in re.split(r"^##+ ", manual["docs/commands.md"], flags=re.M)[1:]:
        command, _, text = section.partition("\n")
        cells = " ".join(re.findall(r"^\| `(-.*?)`", text, re.M))
        shown += [
            f"{command} {flag}" for flag in ["--help", *re.findall(r"(?<![\w-])--?\w[\w-]*", cells)]
        ]

    def works(name):
        *command, flag = name.split()
        return flag in parser_of(*command)._option_string_actions

    check(shown, works, 250)


def test_every_command_line(manual):
    text = "\n".join(blocks(manual, "sh", "console", "")).replace("\\\n", " ")
    lines = (SHELL_ENDS.split(line)[0] for line in re.findall(r"\bckptscope ([a-z]+ .*)", text))

    def works(line):
        command, *words = shlex.split(re.sub(r"\$\(.*\)|\$\w+|\$!|\bPID\b", "4121", line))
        try:
            return bool(parser_of(command).parse_args(words))
        except SystemExit:
            return False

    check(lines, works, 80)


def test_every_variable(manual, world):
    """The shim says which it takes. The others must at least be named in the code."""
    features = channel.ask(world.start("run", mib=1).pid).features
    folders = "checkpoint", "cli", "serving", "snapshots", "tests/cli"
    code = "".join(path.read_text() for name in folders for path in (ROOT / name).rglob("*.py"))
    names = re.findall(r"\bCKPTSCOPE_[A-Z_]+", "".join(manual.values()))
    check(names, lambda name: name in features or f'"{name}"' in code, 20)


def test_every_spelling_of_a_size():
    shown = {"512MiB": 512 * MIB, "8G": 8 * GIB, "8Gi": 8 * GIB, "1.5GB": 1_500_000_000, "9": 9}
    assert {text: parse_size(text) for text in shown} == shown


def test_every_setting_and_file_of_the_gateway(manual, world, tmp_path):
    schema = world.ckptscope("serve", "--schema").stdout
    tables = manual["docs/serving.md"].partition("| For a model")[2].partition("\nA snapshot")[0]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.M))
    check(re.findall(r"`(\w+)`", cells), lambda name: f'"{name}": {{' in schema, 29)

    files = [*blocks(manual, "yaml"), manual["examples/no-gpu.yaml"]]
    files = [text for text in files if re.search(r"^models:", text, re.M)]
    assert len(files) >= 3
    for text in files:
        (tmp_path / "models.yaml").write_text(text)
        variables = dict.fromkeys({*re.findall(r"\$\{(\w+)\}", text)} - {"PORT"}, "value")
        done = world.run([*CKPTSCOPE, "serve", tmp_path / "models.yaml", "--check"], variables)
        lacks_only_engines = {*re.findall(r"line \d+: (\w+ \w+)", done.stderr)} == {"Cannot run"}
        assert done.returncode == 0 or lacks_only_engines, done.stderr


def _members(kind):
    assigned = re.findall(r"self\.(\w+)", inspect.getsource(kind))
    return {*dir(kind), *getattr(kind, "__annotations__", ()), *assigned}


def test_every_python_name_and_argument(manual):
    public = {name: getattr(ckptscope, name) for name in ckptscope.__all__}
    classes = [value for value in public.values() if isinstance(value, type)]
    code = "".join(blocks(manual, "python"))
    check(re.findall(r"\bckptscope\.(?!cluster)(\w+)", code), public.__contains__, 8)

    page = manual["docs/python.md"]
    known = {*public}.union(*map(_members, classes))
    not_ours = {"Popen", "CUresult", "mixed", "ckptscope", "help"}
    arguments = {"cancel", "direct", "env", "fast", "stacks", "wait"}
    names = {*re.findall(r"`(\w+)(?:`|\()", page)} - not_ours - arguments
    check(names, known.__contains__, 75)

    def takes(call):
        name, _, listed = call.partition("(")
        owners = [ckptscope] if name in public else classes
        functions = filter(callable, (getattr(owner, name, None) for owner in owners))
        found = [inspect.signature(each).parameters for each in functions]
        given = re.findall(r"(?<![\w=])([a-z_]+)(?:=([^,)]+))?", listed)
        return any(
            all(k in each and v in ("", repr(each[k].default)) for k, v in given) for each in found
        )

    check({*re.findall(r"`(\w+\([^`]*\))`", page)} - {"help()"}, takes, 20)
