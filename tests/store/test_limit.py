"""What a store gives up to keep within its limit."""

import os
import shutil

from ckptscope import Store
from ckptscope.store import limit
from ckptscope.store.folder import Folder
from support import made_up
from support.standin import MIB


def test_the_least_recently_used_go_first_and_a_chunk_stays_while_anything_needs_it(disk):
    seeds = {"first": [1, 2], "pinned": [3, 4], "shares": [2, 5], "kept": [6], "last": [7]}
    for name, chunks in seeds.items():
        made_up.snapshot(disk, name, chunks, pages_bytes=9)
    for when, name in enumerate(["kept", "first", "pinned", "shares", "last"]):
        os.utime(disk / "snapshots" / name, (when, when))
    (disk / "images").mkdir()
    shutil.copy(disk / "snapshots/pinned/manifest-7", disk / "images" / "pin")

    def evict(mib):
        names, used = limit.evict(Folder(disk), mib * MIB, lambda name: name != "kept")
        Store(disk).remove()
        assert Store(disk).verify() == [] and len(os.listdir(disk / "chunks")) == used // (2 * MIB)
        return names, used // MIB

    assert evict(15) == ([], 14)
    assert evict(13) == (["first"], 12)
    assert evict(9) == (["pinned", "shares"], 8)
    assert evict(1) == (["last"], 6)
