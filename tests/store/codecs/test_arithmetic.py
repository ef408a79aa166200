"""The kernel's casts, means and modes, against NumPy and Python's own numbers."""

import itertools
from fractions import Fraction

import numpy as np
import pytest

from fsmount.store.arrays.casts import INTEGER_TYPES, NUMBER_TYPES, saturating_cast
from fsmount.store.arrays.views.reducers import Mean
from fsmount.store.codecs import native
from tests.support import view_oracle


def any_values(rng, shape, dtype):
    if dtype.kind == "f":
        return (rng.normal(size=shape) * 10.0 ** rng.integers(-9, 9, shape)).astype(dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


@pytest.mark.parametrize("source", [*NUMBER_TYPES, "float16", ">f4", ">i2"])
def test_long_runs_saturate_as_single_values_do(source):
    """Only long runs go through the vectorised loops."""
    edges = np.array(view_oracle.extremes(np.dtype(source)), source)
    for target in map(np.dtype, INTEGER_TYPES):
        expected = [view_oracle.convert(value, target) for value in edges.tolist()]
        assert saturating_cast(np.tile(edges, 67), target).tolist() == expected * 67


def test_a_long_double_keeps_its_last_bits():
    values = np.array([2**63, 2**63], np.longdouble) + np.array([1, -1])
    assert saturating_cast(values, np.dtype("u8")).tolist() == [2**63 + 1, 2**63 - 1]


@pytest.mark.parametrize("dtype", [*map(np.dtype, "BbHhIifd")], ids=str)
def test_means_have_the_bits_that_numpy_gives(dtype):
    rng = np.random.default_rng(0)
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 7, 20], rng.integers(0, 4)).tolist()
        shape.append(int(rng.choice([1, 3, 9, 33, 4500 if len(shape) < 2 else 64])))
        factors = tuple(min(size, int(rng.choice([1, 1, 2, 2, 3, 16]))) for size in shape)
        values, mean = any_values(rng, shape, dtype), Mean(dtype, dtype, None, factors)
        expected = mean.finish(mean.start(values))
        assert native.bin_means(values, factors, result := np.empty_like(expected))
        assert result.tobytes() == expected.tobytes(), (shape, factors)


@pytest.mark.parametrize("dtype", ["u2", "i2", "u4", "i4"])
@pytest.mark.parametrize("count", [1 << 15, (1 << 15) + 2, (1 << 19) - 1, 1 << 19])
def test_large_blocks_neither_wrap_nor_miss_a_tie(dtype, count):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    for (usual, other), extra in itertools.product([(high, high - 1), (low, low + 1)], (-1, 0, 1)):
        values = np.full(count, usual, dtype)
        values[: count // 2 + extra] = other
        assert native.bin_means(values, (count,), mean := np.empty(1, dtype))
        assert mean[0] == round(Fraction(int(values.sum(dtype=np.int64)), count))


@pytest.mark.parametrize(("dtype", "count"), [("u8", 2), ("u1", (1 << 19) + 1)])
def test_means_that_could_be_inexact_are_declined(dtype, count):
    assert not native.bin_means(np.ones(count, dtype), (count,), np.empty(1, dtype))


@pytest.mark.parametrize("dtype", NUMBER_TYPES)
def test_the_mode_is_the_least_of_the_commonest(dtype):
    rng = np.random.default_rng(0)
    rows, counts = np.sort(rng.integers(0, 5, (200, 9))), rng.integers(1, 10, 200)
    native.find_modes(rows.astype(dtype), counts, modes := np.empty(200, dtype))
    expected = [np.bincount(row[:count]).argmax() for row, count in zip(rows, counts, strict=True)]
    assert modes.tolist() == expected


FOUR = np.zeros(4, "u2")


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (native.saturate, (FOUR, np.zeros(3, "u1"))),
        (native.saturate, (FOUR, np.zeros(4, "f4"))),
        (native.saturate, (FOUR.astype(">u2"), np.zeros(4, "u1"))),
        (native.saturate, (np.zeros(9, "u1")[1:].view("u2"), np.zeros(4, "u1"))),
        (native.saturate, (FOUR, np.zeros(8, "u1")[::2])),
        (native.bin_means, (FOUR, (2,), np.zeros(1, "u2"))),
        (native.bin_means, (FOUR, (2,), np.zeros(2, "u1"))),
        (native.bin_means, (FOUR, (0,), np.zeros(2, "u2"))),
        (native.bin_means, (FOUR, (2, 2), np.zeros(2, "u2"))),
        (native.find_modes, (FOUR.reshape(2, 2), np.ones(1, "i8"), np.zeros(2, "u2"))),
        (native.find_modes, (FOUR.reshape(2, 2), np.ones(2, "i8"), np.zeros(2, "u1"))),
        (native.decode_pngs, ([(b"", np.zeros((2, 2, 2), "u1"))],)),
        (native.decode_pngs, ([(b"", np.zeros((0, 2), "u1"))],)),
    ],
)
def test_bad_arguments_raise(function, arguments):
    with pytest.raises((TypeError, ValueError)):
        function(*arguments)
