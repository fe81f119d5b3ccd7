"""The command and the variables with which a server is started."""

import os
import secrets
from collections.abc import Sequence
from typing import NamedTuple

from ckptscope.checkpoint.shim import launching
from ckptscope.checkpoint.shim.options import Options
from ckptscope.serving.config import PORT, Model
from ckptscope.serving.engines import keys, known
from ckptscope.serving.engines.variables import WITHOUT_MULTICAST_OR_FABRIC
from ckptscope.serving.machine.process import MARK
from ckptscope.serving.machine.site import Site
from ckptscope.store.remote import credentials

SERVER_KEY = "CKPTSCOPE_SERVER_KEY"  # by which a replica of a snapshot shows the key that it has

# The store would get every swap, and systemd would take a server's word for ours.
_NOT_INHERITED = (MARK, SERVER_KEY, "CKPTSCOPE_STORE", "NOTIFY_SOCKET")


class Launch(NamedTuple):
    words: list[str]
    env: dict[str, str]
    key: str | None
    mark: str | None


def inherited(model: Model, site: Site) -> dict[str, str]:
    """Return the gateway's variables, but for its own and any that holds one of its keys."""
    withheld = {*_NOT_INHERITED, *model.withheld}
    if model.snapshot and site.config.remote:  # or its snapshot would hold them
        withheld |= credentials.variables(site.config.remote)
    secret = {*site.config.api_keys, *site.config.admin_keys}
    return {k: v for k, v in os.environ.items() if k not in withheld and v not in secret}


def launch(model: Model, site: Site, port: int, uuids: Sequence[str]) -> Launch:
    """Return what starts a server of the model on that port and those GPUs."""
    env = inherited(model, site)
    if uuids or not model.gpu_count:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(uuids)
    if model.gpu_count > 1 and model.swap != "restart":
        env |= WITHOUT_MULTICAST_OR_FABRIC
    if engine := known.identify(model.cmd):
        env = {**engine.variables, **env}
    env["PORT"] = str(port)
    env |= {name: value.replace(PORT, str(port)) for name, value in model.env.items()}
    setup = keys.choose(model, env, site.records.key_file(port))
    env |= setup.variables
    mark = None
    if not model.snapshot:  # whose replicas would all have the same
        mark = env[MARK] = str(site.records.folder / secrets.token_hex(8))
    elif setup.key:
        env[SERVER_KEY] = setup.key
    env.setdefault("SPT_NOENV", "1")  # or setproctitle, which engines use, wipes /proc/PID/environ
    if model.swap != "restart":
        # The staging path's kept buffer is as large as all that the server holds on the GPU.
        options = Options(
            direct=model.can_park, keep=model.keep and model.can_park, cache_plugin=model.drops
        )
        env = launching.environment(options, env)
    words = [word.replace(PORT, str(port)) for word in model.cmd]
    return Launch([*words, *setup.words], env, setup.key, mark)
