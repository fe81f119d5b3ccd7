"""Start a program with the accelerator in it."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from ckptscope.checkpoint.host.log import INFO, log
from ckptscope.checkpoint.shim import cache, preload
from ckptscope.checkpoint.shim.options import Folder, Options, Size
from ckptscope.errors import UsageError

Command = Sequence[str | os.PathLike[str]]


def environment(options: Options, base: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return `base`, or our own environment, with the shim and its options added.

    An option that was not given leaves its variable as it is.
    """
    given = {name: value for name, value in options.settings().items() if value not in ("", "0")}
    del given["CKPTSCOPE_FAST"]  # it has no option, and is on by default
    variables = preload.environment(given, base=base)
    return cache.with_plugin(variables) if options.cache_plugin else variables


def words_of(command: Command) -> list[str]:
    """Return the command as strings, or raise an error if it is not a list of words."""
    if isinstance(command, str | bytes | os.PathLike) or not command:
        raise UsageError('Give the command as a list of words, such as ["python", "serve.py"].')
    return [os.fsdecode(word) for word in command]


def start(
    words: Sequence[str], variables: Mapping[str, str], popen: Mapping[str, Any]
) -> subprocess.Popen[Any]:
    """Start the program in that environment, or raise an error that says why it cannot run."""
    preload.check_program(words, variables.get("PATH"), popen.get("cwd"))
    program = subprocess.Popen(words, env=variables, **popen)
    log(INFO, "Started %s with the shim, as process %d", words[0], program.pid)
    return program


def launch(
    command: Command,
    *,
    direct: bool = False,
    keep: bool = False,
    cache_plugin: bool = False,
    store: Folder | None = None,
    threads: int | None = None,
    skip_zeros: bool = False,
    spill: Folder | None = None,
    max_ram: Size | None = None,
    env: Mapping[str, str] | None = None,
    **popen: Any,
) -> subprocess.Popen[Any]:
    """Start a program with the accelerator in it, and return its `subprocess.Popen` at once.

    Whoever checkpoints the program or its children later gets the faster path. It can be driven
    once it has started using CUDA.

    Args:
        command: The program and its arguments, as a list.
        direct: Have the shim move large allocations itself, skipping zeros and packing floats.
        keep: Keep the host's copy after a restore, which makes the next checkpoint faster.
        cache_plugin: Let vLLM or SGLang give up its KV cache when `Job.drop_cache` asks.
        store: A folder on disk that takes the image in place of RAM. It is made if need be.
        threads: The most threads to use. By default, affinity and CPU quota decide.
        skip_zeros: Let pages of zeros in the staging buffer take no host memory.
        spill: A folder on disk that takes the part of an image that exceeds `max_ram`.
        max_ram: The most RAM that an image may take, in bytes or as text such as "8GiB".
        env: The environment to add the shim's variables to. By default it is ours.
        **popen: Further arguments of `subprocess.Popen`, such as `stdout` or `cwd`.

    Raises:
        Error: The program or a folder cannot be used, or the options contradict each other.
    """
    options = Options(keep, threads, skip_zeros, spill, max_ram, store, direct, cache_plugin)
    return start(words_of(command), environment(options, env), popen)
