"""The short cuts of long reads: whole slabs and recycled buffers."""

import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsmount.store.errors import CorruptDataError
from fsmount.store.reading.sequential import SequentialReader
from fsmount.store.reading.tiles import TileGrid
from fsmount.store.runtime.engine import MIB
from fsmount.store.runtime.jobs import Job
from fsmount.store.runtime.memory import Allowance, Buffers
from tests.support.unmounted import Tree, new_engine, noise, write_array

VALUES = noise((2, 21, 300, 500))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slabs")
    write_array(folder / "a", VALUES, (1, 8, 64, 64), compressor="blosc")
    with new_engine(folder / "state", memory=32 * MIB) as engine:
        yield Tree(folder / "a", engine)


@pytest.mark.parametrize(
    ("view", "expected"),
    [("", VALUES), ("z_3-20/y_7-290", VALUES[:, 3:20, 7:290]), ("flip_z", VALUES[:, ::-1])],
)
@settings(max_examples=10)
@given(data=st.data())
def test_runs_of_any_length_through_slabs(tree, view, expected, data):
    array, flat = tree.node(view).path.array, expected.ravel()
    assert TileGrid(array).is_slab
    reader, step = SequentialReader(array), data.draw(st.integers(30_000, 2_000_000))
    starts = range(data.draw(st.integers(0, flat.size - 1)), flat.size, step)
    dtype = data.draw(st.sampled_from([array.dtype, np.dtype(">f4")]))
    parts = [reader.read(start, min(start + step, flat.size), dtype) for start in starts]
    assert all(part.dtype == dtype for part in parts)
    np.testing.assert_array_equal(np.concatenate(parts), flat[starts.start :])


def test_a_buffer_is_used_again_only_when_no_view_of_it_is_left():
    buffers, layout = Buffers(64 * MIB), ((32, MIB), np.dtype("u1"))
    first = buffers.empty(*layout)
    address, view = first.ctypes.data, first[3:].reshape(-1).view("u2")[5:].data
    del first
    second = buffers.empty(*layout)
    assert second.ctypes.data != address
    del view
    assert buffers.empty(*layout).ctypes.data == address


def test_a_damaged_chunk_spoils_only_its_own_part_of_a_slab(tmp_path, engine):
    values = write_array(tmp_path, noise((16, 512, 1024)), (16, 32, 32), compressor="blosc")
    chunk = tmp_path / "c/0/15/3"
    chunk.write_bytes(chunk.read_bytes()[:20].ljust(chunk.stat().st_size, b"\xff"))
    reader, good = SequentialReader(Tree(tmp_path, engine).top.path.array), 480 * 1024
    np.testing.assert_array_equal(reader.read(0, good, values.dtype), values.ravel()[:good])
    with pytest.raises(CorruptDataError, match="c/0/15/3"):
        reader.read(good, good + 1024, values.dtype)


def test_a_wait_for_memory_lasts_while_its_holder_makes_progress():
    allowance, holder, waiter = Allowance(1), Job(), Job(patience=0.3)
    holder.note_progress(quiet_for=60)
    holding = allowance.reserve(1)
    holder.run(holding.__enter__)
    threading.Timer(0.7, holding.__exit__, [None] * 3).start()
    waiter.run(allowance.reserve(1).__enter__)
    assert waiter.seconds_left() > 0
