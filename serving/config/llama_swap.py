"""llama-swap's settings, rewritten as ours. Each that we cannot honour is named.

One that would change which model answers is a mistake. The others are notices.
"""

import re

from ckptscope.serving.config.document import Items, Pairs, Remarks, Text, Value, is_null, items
from ckptscope.serving.config.placeholders import PORT

_OF_THE_TOP = {"apiKeys": "api_keys"}
_OF_EVERY_MODEL = {
    "healthCheckTimeout": "start_timeout",
    "globalTTL": "ttl",
    "unloadTimeout": "stop_timeout",
}
_OF_A_MODEL = {
    "cmdStop": "stop_cmd",
    "checkEndpoint": "ready",
    "useModelName": "served_as",
    "concurrencyLimit": "concurrency",
    "healthCheckTimeout": "start_timeout",
    "unloadTimeout": "stop_timeout",
    "name": "title",
}
_OF_FILTERS = {
    "stripParams": "strip_params",
    "strip_params": "strip_params",
    "setParams": "set_params",
    "setParamsByID": "variants",
}
# The values by which llama-swap means its default.
_UNSET = {"ttl": "-1", "concurrencyLimit": "0", "unloadTimeout": "0"}
_BY_MEMORY = "models share the GPUs whenever they fit"
_IGNORED = {
    **dict.fromkeys(("logLevel", "logTimeFormat", "logRequests"), "the log is JSON lines"),
    "logToStdout": "each server has a log of its own",
    **dict.fromkeys(("metricsMaxInMemory", "performance"), "the figures are at /metrics"),
    "captureBuffer": "requests are not recorded",
    "startPort": "each server gets a free port",
    "sendLoadingState": "nothing is added to an answer",
    "includeAliasesInList": "aliases are always listed",
    "ui": "the page has no settings",
    "upstream": "every path but a server's /metrics loads its model",
    "compat": "WebSockets are not passed on",
    "capabilities": "put what clients should see under `metadata`",
    "timeouts": "`timeout` limits how long a server may be silent",
    "matrix": _BY_MEMORY,
    "routing": f"{_BY_MEMORY}, and `pin` and `priority` steer that",
}
_REFUSED = {
    "peers": "only servers that the gateway starts are served",
    "profiles": "use `aliases`, and reload the file to change them",
    "selectors": "use `aliases` or `replicas`",
}


def _put(into: Pairs, ours: str, value: Value, theirs: str, remarks: Remarks) -> None:
    if ours in into:
        remarks.mistake(value.line, f"`{theirs}` and `{ours}` set the same thing. Keep one.")
    into[Text(ours, value.line)] = value


def _rename(source: Pairs, into: Pairs, names: dict[str, str], remarks: Remarks) -> None:
    for theirs, ours in names.items():
        value = source.pop(theirs, None)
        if value is not None and value not in ("", _UNSET.get(theirs)) and not is_null(value):
            _put(into, ours, value, theirs, remarks)


def _name_the_rest(settings: Pairs, remarks: Remarks) -> None:
    for key in [key for key in settings if key in _IGNORED or key in _REFUSED]:
        if (value := settings.pop(key)) and not is_null(value):
            if key in _REFUSED:
                words = f"llama-swap's `{key}` cannot be honoured: {_REFUSED[key]}. Remove it."
                remarks.mistake(key.line, words)
            else:
                remarks.notice(key.line, f"llama-swap's `{key}` is ignored: {_IGNORED[key]}.")


def _set_for(names: Value | None, setting: str, to: str, models: Pairs, remarks: Remarks) -> None:
    """Give a setting to the models that those names or aliases stand for."""
    owners: dict[object, Pairs] = {}
    for name, model in models.items():
        if isinstance(model, Pairs):
            known = [name, *items(model.get("aliases", name))]
            owners |= {each: model for each in known if isinstance(each, Text)}
    for name in items(names) if names else ():
        if isinstance(name, Text) and name in owners:
            owners[name].setdefault(Text(setting, name.line), Text(to, name.line))
        else:
            remarks.mistake(name.line, f"there is no model `{name}`.")


def translate_top(top: Pairs, remarks: Remarks) -> None:
    """Rewrite the top level in place. Some of it goes into `defaults`, or into the models."""
    if is_null(keys := top.get("apiKeys")) or keys == "":
        remarks.mistake(top.line_of("apiKeys"), "the value is missing.")
    _rename(top, top, _OF_THE_TOP, remarks)
    defaults, models = remarks.pairs(top.get("defaults")), remarks.pairs(top.get("models"))
    top[Text("defaults", defaults.line)] = defaults
    _rename(top, defaults, _OF_EVERY_MODEL, remarks)
    if isinstance(store := top.get("store"), Pairs) and store.keys() <= {"path"}:
        remarks.notice(top.line_of("store"), "llama-swap's `store` is ignored: it holds its logs.")
        del top["store"]
    hooks = remarks.pairs(top.pop("hooks", None))
    at_start = remarks.pairs(hooks.pop("on_startup", None))
    _set_for(at_start.pop("preload", None), "preload", "true", models, remarks)
    for key in (*hooks, *at_start):
        remarks.mistake(key.line, f"the hook `{key}` cannot be honoured. Only `preload` can.")
    line = top.line_of("groups")
    for group in map(remarks.pairs, remarks.pairs(top.pop("groups", None)).values()):
        words = f"of llama-swap's `groups`, `swap` and `exclusive` are ignored: {_BY_MEMORY}."
        remarks.notice(line, f"{words} A `persistent` group's members get `priority: 1`.")
        if str(group.get("persistent")).lower() in ("true", "yes", "on"):
            _set_for(group.get("members"), "priority", "1", models, remarks)
    _name_the_rest(top, remarks)


def _translate_environment(model: Pairs, remarks: Remarks) -> None:
    if not isinstance(listed := model.get("env"), Items):
        return
    env = model["env"] = Pairs({}, listed.line)
    for item in listed:
        if not (isinstance(item, Text) and (found := re.fullmatch("(?s)([^=]+)=(.*)", item))):
            remarks.mistake(item.line, "each item of `env` must be NAME=VALUE.")
        elif found[1] == "CUDA_VISIBLE_DEVICES" and re.fullmatch(r"[\d, ]+|\$\{.*\}", found[2]):
            numbers = [Text(each.strip(), item.line) for each in found[2].split(",")]
            _put(model, "gpus", Items(numbers, item.line), found[1], remarks)
        elif found[1] == "CUDA_VISIBLE_DEVICES" and found[2] in ("", "-1"):
            _put(model, "gpus", Text("none", item.line), found[1], remarks)
        else:
            env[Text(found[1], item.line)] = Text(found[2], item.line)


def translate_model(model: Pairs, remarks: Remarks) -> None:
    """Rewrite a model's settings in place, all but its `proxy`."""
    if model.get("ttl") == _UNSET["ttl"]:
        del model["ttl"]
    _rename(model, model, _OF_A_MODEL, remarks)
    filters = remarks.pairs(model.pop("filters", None))
    for name in ("stripParams", "strip_params"):
        if isinstance(listed := filters.get(name), Text) and not is_null(listed):
            names = [Text(each, listed.line) for each in re.findall(r"[^,\s]+", listed)]
            filters[name] = Items(names, listed.line)
    _rename(filters, model, _OF_FILTERS, remarks)
    for key in filters:
        remarks.mistake(key.line, f"the filter `{key}` cannot be honoured. Remove it.")
    _translate_environment(model, remarks)
    _name_the_rest(model, remarks)


def command_for(proxy: str, cmd: tuple[str, ...]) -> tuple[str, ...]:
    """Return the command with `${PORT}` in place of the fixed port that `proxy` may name."""
    local = r"http://(?:localhost|127\.0\.0\.1|0\.0\.0\.0):(\d+|\$\{PORT\})/?"
    if not (found := re.fullmatch(local, proxy)):
        raise ValueError(
            f"llama-swap's `proxy` cannot be honoured unless it is http://127.0.0.1:{PORT}. "
            "Have the server listen there."
        )
    if found[1] == PORT:
        return cmd
    port = re.compile(rf"(?<![^=:]){found[1]}(?![^:])")
    places = [index for index, word in enumerate(cmd) if port.search(word)]
    if len(places) != 1 or len(port.findall(cmd[places[0]])) != 1:
        raise ValueError(
            f"the gateway chooses each server's port, and cannot tell where {found[1]} stands in "
            f"`cmd`. Write {PORT} there, and remove `proxy`."
        )
    return tuple(port.sub(PORT, word) for word in cmd)
