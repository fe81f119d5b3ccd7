"""Every setting, with its type and its default. Those with a docstring can be given in the file."""

import dataclasses
import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from pydantic import ConfigDict, SkipValidation, with_config
from pydantic.json_schema import SkipJsonSchema

from ckptscope.serving.config import kinds
from ckptscope.serving.config.values import Replicas
from ckptscope.text import MIB

KEY_VARIABLE = "CKPTSCOPE_API_KEY"
ADMIN_KEY_VARIABLE = "CKPTSCOPE_ADMIN_KEY"
_OURS = frozenset((KEY_VARIABLE, ADMIN_KEY_VARIABLE))
_DOCUMENTED = ConfigDict(use_attribute_docstrings=True)


@with_config(_DOCUMENTED)
@dataclass(frozen=True)
class Model:
    """One model's server, and how to treat it."""

    name: SkipJsonSchema[str]
    cmd: kinds.Command = ()
    """The server, as a line or a list of words. It must listen on 127.0.0.1 at ${PORT}."""
    ready: kinds.UrlPath = "/health"  # empty for `none`
    """The path that gives 200 once it has loaded. With `none`, an open port is enough."""
    ttl: kinds.Limit = math.inf
    """Idle time before it leaves the GPU."""
    stop_after: kinds.Limit = math.inf
    """Idle time before it is stopped."""
    start_timeout: kinds.Limit = 600
    """How long it may take to get ready."""
    env: kinds.Environment = field(default_factory=dict)
    """Further variables."""
    cwd: kinds.Folder = "."
    """The folder that it runs in."""
    aliases: kinds.Names = ()
    """Further names for the same model."""
    served_as: kinds.Name = None
    """The name that the server knows it by."""
    memory: kinds.Size = None
    """What to set aside on each of its GPUs, such as 20GiB."""
    gpus: kinds.Gpus = 1
    """How many GPUs it needs, a list of which, or `none`."""
    concurrency: kinds.OptionalCount = None
    """Requests at once for each replica. Others wait."""
    pin: kinds.Flag = False
    """Start it with the gateway, and never take it off the GPU."""
    resident: kinds.Flag = False
    """Start it with the gateway, and bring it back whenever there is room."""
    preload: kinds.Flag = False
    """Start it with the gateway."""
    swap: kinds.Swap = "direct"
    """How it leaves the GPU."""
    park: kinds.Flag = True
    """Let its context stay on the GPU while there is room."""
    keep: kinds.Flag = True
    """Keep the host's copy while it runs, so that only what changed has to leave."""
    cache: kinds.Cache = "keep"
    """Whether an engine's KV cache survives a swap, or is dropped so that less has to move."""
    snapshot: kinds.Flag = False
    """Save it to the `store` after its first start, and start it from there."""
    replicas: kinds.Bounds = field(default=Replicas())
    """How many servers it has: a number, or {min, max} to follow the queue."""
    priority: kinds.Rank = 0
    """Higher comes in first and leaves last."""
    timeout: kinds.Limit = 600
    """How long a request in flight may get nothing from its server."""
    stop_timeout: kinds.Seconds = 10
    """Time from SIGTERM, or `stop_cmd`, to SIGKILL."""
    stop_cmd: kinds.StopCommand = ()
    """A command that stops the server, in place of SIGTERM. It may use ${PID} and ${PORT}."""
    adapters: kinds.Names = ()
    """Further names, such as those of LoRAs, which reach the server unchanged."""
    api_key: kinds.ServersKey = field(default=None, repr=False)
    """The key that the server itself wants. Known engines get a random one, unless `false`."""
    title: kinds.Prose = ""
    """Its `name` in /v1/models."""
    description: kinds.Prose = ""
    """Its `description` in /v1/models."""
    metadata: kinds.JsonObject = field(default_factory=dict)
    """Its `meta` in /v1/models."""
    unlisted: kinds.Flag = False
    """Leave it out of /v1/models."""
    strip_params: kinds.Names = ()
    """Fields to remove from each JSON request."""
    set_params: kinds.JsonObject = field(default_factory=dict)
    """Fields to set in each JSON request."""
    variants: kinds.JsonObjects = field(default_factory=dict)
    """Further names, each with the fields to set in its JSON requests."""
    # The variables that hold other keys than its own, which its server must not inherit.
    withheld: SkipJsonSchema[frozenset[str]] = field(default=_OURS, compare=False)

    @property
    def names(self) -> tuple[str, ...]:
        """Every name that a request may ask for it by."""
        return tuple(dict.fromkeys((self.name, *self.aliases, *self.variants, *self.adapters)))

    @property
    def gpu_count(self) -> int:
        return self.gpus if isinstance(self.gpus, int) else len(self.gpus)

    @property
    def can_park(self) -> bool:
        return self.swap == "direct"

    @property
    def drops(self) -> bool:
        return self.cache == "drop" and self.can_park

    @property
    def fingerprint(self) -> str:
        """A digest of the settings that a running server cannot change.

        Records and snapshots are known by it, so a new setting counts only where it is given.
        """
        fixed = [self.cmd, dict(self.env), self.cwd, self.gpus, self.swap, self.keep]
        fixed += [{"api_key": self.api_key}] if self.api_key is not None else []
        fixed += [{"cache": self.cache}] if self.drops else []
        return hashlib.sha256(json.dumps(fixed, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def file_name(self) -> str:
        """A name for its files that is safe in any folder and unlike any other model's."""
        digest = hashlib.sha256(self.name.encode()).hexdigest()[:8]
        return f"{re.sub(r'[^A-Za-z0-9]+', '-', self.name).strip('-')[:48] or 'model'}-{digest}"


@with_config(_DOCUMENTED)
@dataclass(frozen=True)
class Config:
    """The models of `ckptscope serve`."""

    path: SkipJsonSchema[Path]
    models: Annotated[Mapping[str, Model], SkipValidation]
    """Each model's settings, by its name."""
    listen: kinds.Address = ("127.0.0.1", 8080)
    """The gateway's HOST:PORT."""
    api_keys: kinds.Keys = field(default=(), repr=False)
    """The keys that clients may send."""
    store: kinds.OptionalFolder = None
    """A folder for snapshots, and for images that `host_ram` has no room for."""
    store_limit: kinds.Size = None
    """Beyond this size, the store's least recently used snapshots are evicted."""
    remote: kinds.Remote = None
    """The URL that snapshots are pushed to, and pulled from by other machines."""
    host_ram: kinds.Size = None
    """Host RAM for images and kept copies, on each machine."""
    headroom: kinds.Size = None
    """What is left free on each GPU."""
    turn: kinds.OptionalSeconds = None
    """How long a busy model keeps the GPU while another waits."""
    max_body: kinds.BodySize = 32 * MIB
    """The largest body of a request."""
    max_queue: kinds.Count = 1024
    """Requests that may wait for one model."""
    max_wait: kinds.Limit = 900
    """How long each may wait."""
    drain: kinds.Seconds = 30
    """How long requests get to finish after SIGTERM."""
    admin_keys: kinds.Keys = field(default=(), repr=False)
    """The only keys that may load, unload, reload and read logs."""
    cors_origins: kinds.Origins = ()
    """The origins of web pages that may use the gateway."""
    allowed_hosts: kinds.Hosts = ()
    """Further names that a gateway without a key may be reached by."""
    notices: SkipJsonSchema[tuple[str, ...]] = ()  # what the file's author should know

    def without_keys(self) -> "Config":
        """Return a copy for the machines that run the servers, which admit no client."""
        return dataclasses.replace(self, api_keys=(), admin_keys=())


def names_in_file(kind: type[Model] | type[Config]) -> list[str]:
    internal = ("name", "withheld", "path", "notices")
    return [each.name for each in dataclasses.fields(kind) if each.name not in internal]
