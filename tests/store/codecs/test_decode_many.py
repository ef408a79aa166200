"""The kernel's decoding and scattering, against NumPy's indexing."""

import gzip
import zlib

import numcodecs
import numpy as np
import pytest

from fsmount.store.codecs import native
from fsmount.store.drivers.precomputed import segmentation

ENCODERS = {
    "raw": bytes,
    "blosc": numcodecs.Blosc().encode,
    "zstd": numcodecs.Zstd().encode,
    "gzip": gzip.compress,
}
DTYPES = ["u1", "u2", "f4", "M8[s]", "c16", "S3", [("a", "u1"), ("b", "f8")]]
ALL = (slice(None),)


def noise(rng, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return rng.integers(0, 4, size, np.uint8).view(dtype).reshape(shape)


def random_within(rng, shape):
    starts = [int(rng.integers(size)) * int(rng.integers(2)) for size in shape]
    return tuple(slice(start, None, int(rng.choice([1, 1, 1, 2, 9]))) for start in starts)


def strided(rng, shape, dtype):
    """An array whose axes are in any order in memory, and may have gaps or run backwards."""
    order = rng.permutation(len(shape)) if rng.integers(2) else np.arange(len(shape))
    steps = [int(rng.choice([1, 1, 1, -1, 2])) for _ in shape]
    whole = noise(rng, [shape[axis] * abs(steps[axis]) for axis in order], dtype)
    return whole.transpose(np.argsort(order))[*(slice(None, None, step) for step in steps), ...]


def decode_one(compressor, data, size):
    target = np.zeros(size, np.uint8)
    damage = native.decode_many(compressor, 0, None, [(data, (size,), ALL, ALL)], target, 0)
    return damage.get(0) or target.tobytes()


@pytest.mark.parametrize("compressor", [*ENCODERS, "shuffle+raw", "shuffle+gzip"])
def test_boxes_land_where_numpy_puts_them(compressor):
    rng = np.random.default_rng(0)
    is_shuffled, _, codec = compressor.rpartition("+")
    for _ in range(300):
        dtype = np.dtype(DTYPES[rng.integers(len(DTYPES))])
        shape = tuple(rng.choice([1, 2, 5, 8], rng.integers(1, 5)).tolist())
        within = random_within(rng, shape)
        chunks = [noise(rng, shape, dtype) for _ in range(rng.integers(1, 40))]
        *others, width = chunks[0][within].shape
        target = strided(rng, (*(size + 2 for size in others), width * len(chunks) + 1), dtype)
        expected, pieces = target.copy(), []
        for number, chunk in enumerate(chunks):
            place = (*[slice(1, -1)] * len(others), slice(number * width, (number + 1) * width))
            expected[place] = chunk[within]
            stored = numcodecs.Shuffle(dtype.itemsize if is_shuffled else 1).encode(chunk.tobytes())
            pieces.append((ENCODERS[codec](bytes(stored)), shape, within, place))
        assert native.decode_many(compressor, 0, None, pieces, target, 0) == {}
        assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize("block", [None, (8, 8, 8)])
@pytest.mark.parametrize("misalignment", [0, 16])
@pytest.mark.parametrize("width", [16, 48, 20, 528])
def test_a_target_too_large_for_the_cpus_caches(block, misalignment, width):
    memory = np.zeros(33 << 20, np.uint8)
    start = -memory.ctypes.data % 64 + misalignment
    target = memory[start : start + (32 << 20)].view("u4").reshape(1, 16, 256, 2048)
    chunks = noise(np.random.default_rng(0), (3, 1, 4, 5, width + 1), "u4")
    places = [np.s_[:, 2:6, 7:12, number * width : (number + 1) * width] for number in range(3)]
    stored = [segmentation.encode(chunk, block) if block else chunk.tobytes() for chunk in chunks]
    pieces = [
        (data, chunks[0].shape, np.s_[:, :, :, 1:], place)
        for data, place in zip(stored, places, strict=True)
    ]
    assert native.decode_many("raw", 0, block, pieces, target, 1 << 20) == {}
    np.testing.assert_array_equal([target[place] for place in places], chunks[..., 1:])
    assert np.count_nonzero(target) == np.count_nonzero(chunks[..., 1:])


@pytest.mark.parametrize("rank", [0, 32])
def test_the_least_and_greatest_rank(rank):
    target = np.zeros((1,) * rank, np.uint16)
    piece = (b"\1\2", target.shape, ALL * rank, ALL * rank)
    assert native.decode_many("raw", 0, None, [piece], target, 0) == {}
    assert target.item() == 0x201


@pytest.mark.parametrize("compressor", ["raw", "zstd"])
@pytest.mark.parametrize(("dtype", "swap"), [("u2", 2), ("c8", 4), ("f8", 8), ("g", 16)])
@pytest.mark.parametrize("step", [1, 2])
def test_bytes_are_swapped(compressor, dtype, swap, step):
    values = np.arange(50).astype(dtype)
    data = ENCODERS[compressor](values.byteswap().tobytes())
    target = np.zeros(50 // step, dtype)
    piece = (data, (50,), (slice(None, None, step),), ALL)
    assert native.decode_many(compressor, swap, None, [piece], target, 0) == {}
    np.testing.assert_array_equal(target, values[::step])


@pytest.mark.parametrize("compressor", ENCODERS)
def test_a_damaged_piece_spoils_no_other(compressor):
    chunks = noise(np.random.default_rng(0), (5, 16, 16), "u2")
    stored = [ENCODERS[compressor](chunk.tobytes()) for chunk in chunks]
    stored[1] = stored[1][:-3]
    stored[3] = ENCODERS[compressor](bytes(510))
    target = np.zeros((16, 5 * 16), "u2")
    pieces = [
        (data, (16, 16), ALL * 2, np.s_[:, 16 * number : 16 * number + 16])
        for number, data in enumerate(stored)
    ]
    damage = native.decode_many(compressor, 0, None, pieces, target, 0)
    assert list(damage) == [1, 3]
    assert damage[3] == "it decodes to 510 bytes, not 512"
    np.testing.assert_array_equal(np.hsplit(target, 5)[::2], chunks[::2])


def test_streams_may_follow_one_another():
    for encode in (gzip.compress, zlib.compress):
        assert decode_one("gzip", encode(b"ab") + encode(b"cde") + bytes(7), 5) == b"abcde"
        assert "cut short" in decode_one("gzip", encode(b"abcde") + b"\0\1", 5)
    encode = ENCODERS["zstd"]
    assert decode_one("zstd", encode(b"ab") + encode(b"cde"), 5) == b"abcde"


def test_a_zstd_frame_that_states_no_size_is_bounded():
    # RFC 8878: a header with only a window, then a last block that repeats one byte 1000 times.
    frame = b"\x28\xb5\x2f\xfd\0\0" + (1000 << 3 | 0b011).to_bytes(3, "little") + b"x"
    assert decode_one("zstd", frame, 1000) == b"x" * 1000
    assert decode_one("zstd", frame, 999) == "it expands to more than the 999 bytes expected"


@pytest.mark.parametrize("compressor", ["raw", "gzip"])
@pytest.mark.parametrize("dtype", ["<u4", "<u8", ">u8"])
def test_boxes_of_a_segmentation(compressor, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    for _ in range(60):
        shape = (int(rng.integers(1, 3)), *rng.integers(1, 20, 3).tolist())
        block = tuple(rng.choice([1, 3, 8, 8, 8, 16], 3).tolist())
        labels = rng.integers(0, 1 << 8 * dtype.itemsize, rng.choice([1, 2, 4, 9, 99, 999]), "u8")
        chunk = rng.choice(labels, shape).astype(dtype.newbyteorder("<"))
        encoded = segmentation.encode(chunk, block)
        within = random_within(rng, shape)
        target = strided(rng, chunk[within].shape, dtype)
        pieces = [(ENCODERS[compressor](encoded), shape, within, ALL * 4)]
        arguments = compressor, 0 if dtype.isnative else dtype.itemsize, block, pieces, target
        assert native.decode_many(*arguments, len(encoded)) == {}
        np.testing.assert_array_equal(target, chunk[within])
        assert "expands to more" in native.decode_many(*arguments, len(encoded) - 1)[0]


@pytest.mark.parametrize(
    "change",
    [
        {"compressor": "lzma"},
        {"swap": 3},
        {"block": (8, 8, 8)},
        {"target": np.zeros(4, object)},
        {"target": np.frombuffer(bytes(8), "u2")},
        {"target": np.zeros(3, "u2")},
        {"pieces": [(bytes(8), (4, 1), ALL, ALL)]},
        {"pieces": [(bytes(8), (-4,), ALL, ALL)]},
        {"pieces": [(bytes(8), (1 << 62,), (slice(4),), ALL)]},
        {"pieces": [(bytes(8), (4,), (slice(None, None, -1),), ALL)]},
        {"pieces": [(bytes(8), (4,), (slice(2),), (slice(None, None, 2),))]},
        {"pieces": [(bytes(8), (4,), (0,), ALL)]},
        {"pieces": [("text", (4,), ALL, ALL)]},
        {"pieces": [None]},
    ],
)
def test_bad_arguments_raise(change):
    good = {"compressor": "raw", "swap": 0, "block": None, "target": np.zeros(4, "u2"), "limit": 0}
    good["pieces"] = [(bytes(8), (4,), ALL, ALL)]
    assert native.decode_many(**good) == {}
    with pytest.raises((TypeError, ValueError)):
        native.decode_many(**good | change)
