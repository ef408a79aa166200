"""Any chain of views, read at any offset and length, equals the oracle."""

import io
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, note, settings
from hypothesis import strategies as st

from fsmount.store.arrays.views import reduced
from fsmount.store.errors import InexactValueError
from fsmount.store.runtime.engine import MIB
from tests.support import view_oracle as oracle
from tests.support.needs import IS_LONG
from tests.support.unmounted import Tree, new_engine, noise, read_range, write_array

EFFORT = 20 if IS_LONG else 1


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("chains")


def draw_small_array(draw, path):
    dtype = np.dtype(draw(st.sampled_from([*oracle.NUMBERS, "bool"])))
    rank = draw(st.sampled_from([2, 3, 1, 4, 5, 0]))
    shape = [draw(st.integers(1, (0, 60, 22, 9, 5, 4)[rank])) for _ in range(rank)]
    chunks = [draw(st.integers(-(-size // 4), size + 1)) for size in shape]
    names = tuple(draw(st.permutations("zyxct"))[:rank])
    random = np.random.default_rng(draw(st.integers(0, 1000)))
    pool = np.array(oracle.extremes(dtype), dtype)
    values = np.array(random.choice(random.choice(pool, draw(st.integers(2, 12))), shape))
    fill = int(dtype.kind in "iuf" and draw(st.booleans())) * 7
    if rank and draw(st.booleans()):
        values[: chunks[0]] = fill  # these chunks are not stored
    missing = 7 if dtype.kind in "iuf" and draw(st.booleans()) else None
    write_array(
        path,
        values,
        chunks,
        shards=[2 * chunk for chunk in chunks] if draw(st.booleans()) else None,
        dimension_names=names,
        attributes={"_FillValue": missing} if missing else {},
        **({"fill_value": fill} if fill else {}),
    )
    note(f"{values!r} as {names} in chunks of {chunks}; missing: {missing}")
    return oracle.Expected(values, names, missing)


def draw_chain(draw, expected, load, failure):
    """`load` is for views that must fail, and to pin the last bits of sums of floats."""
    path = ""
    for _ in range(draw(st.integers(1, 4))):
        before = expected.values
        try:
            view, expected = oracle.draw_view(draw, expected)
        except oracle.DoesNotFitError as error:
            with pytest.raises(failure):
                load(f"{path}{error}")
            continue
        path += f"{view}/"
        note(path)
        if expected.is_approximate:
            found, parts = load(path), np.abs([before.real, before.imag], dtype=float)
            slack = 1e-13 * parts[np.isfinite(parts)].sum()
            precision = 2 * np.finfo(found.dtype).eps
            assert found.dtype == expected.values.dtype
            if found.dtype.kind != "c" or not np.isinf(parts).any():  # inf / n has no one answer
                np.testing.assert_allclose(found, expected.values, precision, slack)
            expected = expected.with_values(found)
    return path, expected


def draw_file(draw, expected):
    suffix = draw(st.sampled_from(["tif"] * expected.has_tiff + ["npy", "raw"]))
    if suffix == "tif":
        dtype = np.dtype(oracle.TIFF_TYPES[expected.values.dtype.name])
        return "data.tif", np.frombuffer(expected.tiff_pixels(), dtype)
    return f"data.{suffix}", expected.values.ravel()


def draw_spans(draw, size):
    starts = draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=4))
    return [(start, draw(st.integers(start + 1, size))) for start in starts]


def check_file(whole, parts, name, pixels, expected):
    """Values are compared as numbers, since NaN and zero each have several spellings."""
    found = np.frombuffer(whole[-pixels.nbytes :], pixels.dtype)
    np.testing.assert_array_equal([found.real, found.imag], [pixels.real, pixels.imag])
    for (start, stop), data in parts.items():
        assert data == whole[start:stop], (start, stop)
    if name == "data.raw":
        assert len(whole) == pixels.nbytes
    if name == "data.npy":
        loaded = np.load(io.BytesIO(whole))
        assert (loaded.shape, loaded.dtype) == (expected.values.shape, expected.values.dtype)
        assert loaded.tobytes() == found.tobytes()


def check_unmounted(draw, tree, expected, step):
    path, expected = draw_chain(draw, expected, tree.load, InexactValueError)
    name, pixels = draw_file(draw, expected)
    content = tree.node(path + name).content()
    header = content.size - pixels.nbytes
    spans = [(header + start, header + stop) for start, stop in draw_spans(draw, pixels.nbytes)]
    spans.append(draw_spans(draw, content.size)[0])
    parts = {span: read_range(content, *span) for span in spans}
    whole = tree.read(path + name, step)
    check_file(whole, parts, name, pixels, expected)
    assert all(read_range(content, *span) == parts[span] for span in spans)


@settings(max_examples=100 * EFFORT)
@given(st.data(), st.sampled_from([1 << 21, 60, 7]))
def test_every_dtype_with_awkward_values(scratch, data, piece):
    expected = draw_small_array(data.draw, scratch / "small")
    with (
        new_engine(scratch, memory=16 * MIB) as engine,
        mock.patch.object(reduced, "_PIECE_ELEMENTS", piece),
    ):
        check_unmounted(data.draw, Tree(scratch / "small", engine), expected, None)


@pytest.fixture(scope="module")
def large(scratch):
    """One layer of its chunks is 1.3 MB, and some chunks are not stored."""
    values = noise((2, 21, 150, 170))
    values[1, :16, 32:96] = 0
    write_array(scratch / "large/a", values, (2, 13, 32, 48), dimension_names=[*"czyx"])
    return oracle.Expected(values, tuple("czyx"))


@settings(max_examples=15 * EFFORT)
@given(st.data(), st.sampled_from([1, 4, 64]), st.sampled_from([0, 64]), st.integers(20_000, MIB))
def test_with_tiles_read_ahead_and_spill(scratch, large, data, memory, spill, step):
    with (
        new_engine(scratch, memory=memory * MIB, spill_size=spill * MIB) as engine,
        mock.patch.object(reduced, "_PIECE_ELEMENTS", 1 << 16),
    ):
        check_unmounted(data.draw, Tree(scratch / "large/a", engine), large, step)


@pytest.fixture(scope="module")
def mounted(module_mount, scratch, large):
    return module_mount(scratch / "large", "memory=16M")


@settings(max_examples=15 * EFFORT)
@given(st.data())
def test_through_the_kernel(mounted, large, data):
    def load(path):
        return np.load(io.BytesIO((mounted / "a" / path / "data.npy").read_bytes()))

    path, expected = draw_chain(data.draw, large, load, OSError)
    name, pixels = draw_file(data.draw, expected)
    with (mounted / "a" / path / name).open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        spans = draw_spans(data.draw, size)
        parts = {(a, b): os.pread(file.fileno(), b - a, a) for a, b in spans}
        whole = file.read()
    assert len(whole) == size
    check_file(whole, parts, name, pixels, expected)


@pytest.mark.parametrize("view", ["bin_x12", "bin_3x5x4", "bin_x40", "bin_20", "project_x_sum"])
@pytest.mark.parametrize("piece", [1 << 21, 500])
def test_a_sum_of_floats_has_the_same_bits_however_it_is_read(tmp_path, engine, view, piece):
    write_array(tmp_path, np.random.default_rng(0).normal(size=(6, 25, 120)), (1, 25, 60))
    with mock.patch.object(reduced, "_PIECE_ELEMENTS", piece):
        with new_engine(engine.state_dir, memory=16 * MIB) as other:
            whole = Tree(tmp_path, other).read(f"{view}/data.raw")
        content = Tree(tmp_path, engine).node(f"{view}/data.raw").content()
        for start in range(0, len(whole), 8 * 7):
            assert read_range(content, start, start + 8) == whole[start : start + 8]
