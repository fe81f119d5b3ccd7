"""Processes of support/allocator.py that share GPU memory, on the stand-in or on a GPU."""

import ast
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from ckptscope.checkpoint.shim import channel
from support.direct import ALLOCATOR
from support.standin import CKPTSCOPE, Target

APIS = ["descriptor", "legacy"]
RUN = [*CKPTSCOPE, "run", "--"]
DIRECT = [*CKPTSCOPE, "run", "--direct", "--keep", "--"]
RING = [sys.executable, Path(__file__).with_name("ring_of_ranks.py")]


class Rank(Target):
    def __call__(self, code):
        answer = self.ask(code)
        assert answer, f"{self.pid} died of {code}"
        return ast.literal_eval(answer)

    def status(self):
        return channel.ask(self.pid)


class View(NamedTuple):
    """Shared memory, as one process has it mapped."""

    rank: Rank
    address: int
    mib: int

    def digest(self):
        return self.rank(f"digest({self.address}, {self.mib})")

    def scribble(self):
        """Change its first and last bytes."""
        for at in (self.address, self.address + (self.mib << 20) - 8):
            self.rank(f"write({at}, os.urandom(8))")


class Ranks(list):
    """They all have both ends of one socket, over which descriptors go from any to any other."""

    def __init__(self, card, *unders, env=None):
        self.card, self.ends = card, socket.socketpair()
        self.entry, self.exit = (end.fileno() for end in self.ends)
        self.add(*unders, env=env)

    def add(self, *unders, env=None):
        """Start a process under each of the commands."""
        fds = [self.entry, self.exit]
        popens = [self.card.popen([*under, *ALLOCATOR], env, pass_fds=fds) for under in unders]
        self.extend(added := [*map(Rank, popens)])
        return added

    def own(self, owner, api, mib=4, location="ON_DEVICE"):
        making = f"allocate({mib})" if api == "legacy" else f"create({mib}, location={location})"
        address = owner(making)
        owner(f"blocks.pop({address}) and None")  # others will write to it
        return View(owner, address, mib)

    def lend(self, view, api, importer):
        owner, address, mib = view
        if api == "legacy":
            handle = owner(f"legacy_handle({address})")
            return View(importer, importer(f"open_legacy({handle})"), mib)
        owner(f"send_descriptor({self.entry}, export(handles[{address}]))")
        return View(
            importer, importer(f"map_descriptor(receive_descriptor({self.exit}), {mib})"), mib
        )

    def share(self, api, owner, *importers, **how):
        """Return the owner's view of new memory, and then each importer's."""
        view = self.own(owner, api, **how)
        return [view, *(self.lend(view, api, importer) for importer in importers)]

    def __del__(self):
        for end in self.ends:
            end.close()


def check_shared(views, expected=None):
    """All see the same bytes, and whatever any of them writes. Return the digest afterwards."""
    for writer in views:
        digests = {view.digest() for view in views}
        assert len(digests) == 1 and expected in (None, *digests)
        writer.scribble()
        expected = writer.digest()
        assert expected not in digests
    assert {view.digest() for view in views} == {expected}
    return expected


def close(view, api):
    """Give up an import."""
    if api == "legacy":
        view.rank(f"call('cuIpcCloseMemHandle', u64({view.address}))")
    else:
        _unmap(view)


def free(view, api):
    """Give up memory of one's own."""
    if api == "legacy":
        view.rank(f"call('cuMemFree_v2', u64({view.address}))")
    else:
        _unmap(view)


def _unmap(view):
    span = f"u64({view.address}), u64({view.mib} * MIB)"
    view.rank(
        f"call('cuMemUnmap', {span}), call('cuMemRelease', u64(handles.pop({view.address}))), "
        f"call('cuMemAddressFree', {span})"
    )
