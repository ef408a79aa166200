"""Files whose order runs across the chunks."""

import numpy as np
import pytest

from fsmount.store.reading.tiles import TileGrid
from fsmount.store.runtime.engine import MIB
from tests.support.unmounted import Tree, new_engine, noise, write_array

PLANES = noise((600, 60, 70))
CASES = {
    "transposed planes": ((1, 60, 70), "transpose_x+y+z", PLANES.T),
    "long in time": ((600, 5, 3), "", PLANES),
    "cropped and cast": (
        (600, 5, 3),
        "z_7-/x_2-/as_uint8",
        PLANES[7:, :, 2:].clip(0, 255).astype("u1"),
    ),
}


@pytest.mark.parametrize("spill_size", [0, 64 * MIB])
@pytest.mark.parametrize("case", CASES)
def test_they_are_right_with_or_without_room_to_spill(tmp_path, case, spill_size):
    chunks, view, expected = CASES[case]
    write_array(tmp_path / "a", PLANES, chunks, compressor="zstd")
    with new_engine(tmp_path / "state", memory=MIB, spill_size=spill_size) as engine:
        tree = Tree(tmp_path / "a", engine)
        assert TileGrid(tree.node(view).path.array).runs_across
        assert tree.read(f"{view}/data.raw", 50_000) == expected.tobytes()
        assert engine.cache.used <= MIB
        passes = tree.top.source.catalog.store.traffic["bytes_read"] / PLANES.nbytes
    assert passes < 3 or not spill_size


@pytest.mark.parametrize("case", CASES)
def test_each_remote_chunk_travels_once(tmp_path, web, case):
    chunks, view, expected = CASES[case]
    write_array(tmp_path / "a", PLANES, chunks)
    with new_engine(tmp_path / "state", memory=MIB, spill_size=64 * MIB) as engine:
        assert Tree(f"{web.url}/a", engine).read(f"{view}/data.raw", 50_000) == expected.tobytes()
    fetches = web.chunk_requests()
    assert fetches.total() <= 1.05 * len(fetches)


def test_a_scattered_read_takes_only_the_chunks_under_it(tmp_path, web):
    write_array(tmp_path / "a", PLANES, (600, 5, 3))
    with new_engine(tmp_path / "state", memory=MIB, spill_size=64 * MIB) as engine:
        content = Tree(f"{web.url}/a", engine).node("data.raw").content()
        start = 2 * int(np.ravel_multi_index((300, 7, 3), PLANES.shape))
        assert bytes(content.read(start, start + 6, wait=True)) == PLANES[300, 7, 3:6].tobytes()
    assert web.chunk_requests() == {"a/c/0/1/1": 1}
