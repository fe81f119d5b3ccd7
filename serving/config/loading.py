"""From the file to a `Config`, or to all of its mistakes at once."""

import dataclasses
import difflib
import functools
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from ckptscope.errors import Error
from ckptscope.serving.config import checks, document, llama_swap, values
from ckptscope.serving.config.document import Pairs, Remarks, Text
from ckptscope.serving.config.placeholders import RESERVED, Scope
from ckptscope.serving.config.settings import (
    ADMIN_KEY_VARIABLE,
    KEY_VARIABLE,
    Config,
    Model,
    names_in_file,
)
from ckptscope.text import printable

_MOST_SHOWN = 100
_Settings = TypeVar("_Settings", Model, Config)
_adapter: Any = functools.cache(TypeAdapter)


def _validate(
    kind: type[_Settings], given: Pairs, scope: Scope, remarks: Remarks, **fixed: object
) -> tuple[_Settings, set[str]]:
    """Return the settings, and the names of those that are wrong and so have their defaults."""
    known: list[str] = names_in_file(kind)
    fields, wrong = fixed, set[str]()
    for key, value in given.items():
        if key in known:
            fields[str(key)] = value
        elif not key.startswith("x-"):  # a place for anchors, as in Compose files
            choices = [*known, "macros", *(["defaults"] if kind is Config else [])]
            near = difflib.get_close_matches(key.lower(), choices, 1)
            hint = f"Did you mean `{near[0]}`?" if near else f"There are: {', '.join(choices)}."
            remarks.mistake(key.line, f"there is no setting `{key}` here. {hint}")
    try:
        return _adapter(kind).validate_python(fields, context=scope), wrong
    except ValidationError as failure:
        for error in failure.errors():
            wrong.add(name := str(error["loc"][0]))
            for problem in error["ctx"]["error"].args:
                remarks.mistake(given[name].line, problem)
    right = {name: value for name, value in fields.items() if name not in wrong}
    return _adapter(kind).validate_python(right, context=scope), wrong


def _macros(settings: Pairs, remarks: Remarks) -> dict[str, Text]:
    found = {}
    for name, value in remarks.pairs(settings.pop("macros", None)).items():
        if name in RESERVED or not re.fullmatch(r"[\w-]+", name):
            remarks.mistake(name.line, f"`{name}` cannot name a macro. Choose another name.")
        elif isinstance(value, Text):
            found[name] = value
        else:
            remarks.mistake(value.line, "a macro is one value, not a list or a mapping.")
    return found


def _model(name: Text, given: Pairs, scope: Scope, has_store: bool, remarks: Remarks) -> Model:
    proxy = given.pop("proxy", None)
    model, wrong = _validate(Model, given, scope, remarks, name=str(name))
    model = dataclasses.replace(model, cwd=os.path.abspath(model.cwd))
    if proxy and "cmd" not in wrong:
        try:
            cmd = llama_swap.command_for(values.read_text(proxy, scope), model.cmd)
            model = dataclasses.replace(model, cmd=cmd)
        except ValueError as error:
            wrong.add("cmd")
            remarks.mistake(proxy.line, str(error))
    if "cmd" not in given:
        remarks.mistake(name.line, f"`{name}` needs a `cmd`, the command that starts its server.")
    elif not wrong & {"cmd", "env"} and (problem := checks.lacks_port(model)):
        remarks.mistake(name.line, problem)
    for problem in checks.contradictions(model, has_store):
        remarks.mistake(name.line, problem)
    if given.get("gpus") == "0":
        say = remarks.mistake if checks.seems_to_want_a_gpu(model) else remarks.notice
        words = "`gpus: 0` hides every GPU. Write `gpus: [0]` for the first, or `gpus: none`."
        say(given["gpus"].line, words)
    return model


def _own_keys(config: Config, remarks: Remarks) -> Config:
    """Add the keys that the environment gives."""
    keys = {KEY_VARIABLE: config.api_keys, ADMIN_KEY_VARIABLE: config.admin_keys}
    for variable in keys:
        try:
            if key := os.environ.get(variable):
                keys[variable] += (values.checked_key(key),)
        except ValueError:
            remarks.mistake(0, f"{variable} is blank, or a placeholder. Set it to the key itself.")
    return dataclasses.replace(
        config, api_keys=keys[KEY_VARIABLE], admin_keys=keys[ADMIN_KEY_VARIABLE]
    )


def _config(path: Path, top: Pairs, remarks: Remarks) -> tuple[Config, dict[str, Pairs]]:
    """Return the settings, and what the file gives for each model."""
    llama_swap.translate_top(top, remarks)
    defaults, listed = remarks.pairs(top.pop("defaults")), remarks.pairs(top.pop("models", None))
    if not listed and not remarks.mistakes:
        remarks.mistake(top.line, "it lists no `models`.")
    llama_swap.translate_model(defaults, remarks)
    macros = _macros(top, remarks) | _macros(defaults, remarks)
    outer = Scope(macros)
    config, _ = _validate(Config, top, outer, remarks, path=path, models={})
    for name in ("remote", "store_limit"):
        if name in top and "store" not in top:
            remarks.mistake(top[name].line, f"`{name}` needs a `store` at the top level.")
    models, sources, secrets, taken = {}, {}, {}, Counter(listed.keys())
    for name, value in listed.items():
        llama_swap.translate_model(own := remarks.pairs(value), remarks)
        scope = Scope(macros | _macros(own, remarks), name)
        given = sources[name] = Pairs(defaults | own, own.line)
        if "env" in given:
            env = remarks.pairs(defaults.get("env")) | remarks.pairs(own.get("env"))
            given["env"] = Pairs(env, given["env"].line)
        model = models[str(name)] = _model(name, given, scope, "store" in top, remarks)
        secrets[model.name] = scope.secrets
        taken.update(further := {*model.aliases, *model.names[1:]})
        for twice in sorted(other for other in further if taken[other] > 1):
            remarks.mistake(name.line, f"the alias `{twice}` already names a model.")
    every_secret = set[str]().union(*secrets.values())
    for name, model in models.items():
        withheld = model.withheld | outer.secrets | (every_secret - secrets[name])
        models[name] = dataclasses.replace(model, withheld=withheld)
    return _own_keys(dataclasses.replace(config, models=models), remarks), sources


def _in_words(path: Path, remarks: Iterable[tuple[int, str]]) -> list[str]:
    ordered = sorted(remarks, key=lambda remark: remark[0])
    lines = [
        printable(f"{path}, line {line}: {words}" if line else words)
        for line, words in ordered[:_MOST_SHOWN]
    ]
    return lines + [f"And {len(ordered) - len(lines)} more."] * (len(ordered) > len(lines))


def load(path: Path, previous: Config | None = None, strict: bool = False) -> Config:
    """Read the file at `path`, or raise an `Error` that names every mistake with its line.

    A program or folder that this machine lacks is only a notice, since it may be installed later,
    or on other machines. It is a mistake if `strict`, or if the model's command differs from that
    in the `previous` settings, whose server it would replace.
    """
    remarks = Remarks()
    if (root := document.read(path, remarks)) is not None:
        config, sources = _config(Path(os.path.abspath(path)), remarks.pairs(root), remarks)
        for name, model in config.models.items():
            old = previous.models.get(name) if previous else model
            is_new = not old or old.fingerprint != model.fingerprint
            say = remarks.mistake if strict or is_new else remarks.notice
            for setting, problem in checks.obstacles(model):
                say(sources[name].get(setting, sources[name]).line, problem)
        if not remarks.mistakes:
            return dataclasses.replace(config, notices=tuple(_in_words(path, remarks.notices)))
    lines = _in_words(path, remarks.mistakes)
    if remarks.notices:
        lines += ["These would not stop it:", *_in_words(path, remarks.notices)]
    raise Error("\n".join(lines))
