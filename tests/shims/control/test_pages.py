import ctypes
import random
from pathlib import Path

import pytest

from ckptscope.checkpoint.shim.channel import PAGE_HEADER
from support.standin import ROOT, compile_c


@pytest.fixture
def page(tmp_path):
    sources = Path(__file__).with_name("pages.c"), ROOT / "shims/control/pages.c"
    built = compile_c(tmp_path / "pages.so", "-shared", "-fPIC", f"-I{ROOT}/shims", *sources)
    library, buffer = ctypes.CDLL(built), ctypes.create_string_buffer(4096)

    def page(client, reply=None):
        if reply is None:
            length = library.next_page(buffer, client)
        else:
            length = library.first_page(buffer, client, reply, ctypes.c_size_t(len(reply)))
        return *PAGE_HEADER.unpack_from(buffer), buffer.raw[PAGE_HEADER.size : length]

    return page


def test_clients_that_take_turns_each_get_their_whole_reply(page):
    rng = random.Random(1)
    sizes = [1, *range(4076, 4100), 8191, 8192, 100_000, 3_000_000]
    replies = dict(enumerate(map(rng.randbytes, sizes)))
    got = {client: page(client, reply)[2] for client, reply in replies.items()}
    while waiting := [client for client in got if len(got[client]) < sizes[client]]:
        length, offset, part = page(client := rng.choice(waiting))
        assert (length, offset) == (sizes[client], len(got[client]))
        got[client] += part
    assert got == replies and page(len(sizes) - 1) == (0, 0, b"")


def test_the_replies_of_dead_clients_give_way_and_the_loss_is_told(page):
    for client in range(100):
        page(client, bytes([client]) * 5000)
    assert page(0) == (0, 0, b"")
    assert set(page(99)[2]) == {99}
