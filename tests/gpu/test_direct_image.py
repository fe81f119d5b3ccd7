"""The direct path's image on the real driver. Run these with `scripts/test -m gpu -s`."""

import pytest

from support.images import read_find_and_edit

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("how", ["checkpoint", "park"])
def test_every_kind_of_chunk_is_read_found_and_edited(gpu, how):
    read_find_and_edit(gpu, how)
