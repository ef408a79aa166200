"""Seeded arrays and chains of views, for the tests and benchmarks of memory."""

import math
import os
import random

import numpy as np

from tests.support.unmounted import create_array

_LARGEST_CHUNK_BYTES, _MOST_CHUNKS = 32 << 20, 8192


def write_repeating(path, shape, dtype, chunks):
    """Every chunk is the same noise. The copies are hard links, which take no time."""
    block = np.random.default_rng(0).integers(1, 100, chunks).astype(dtype)
    create_array(path, shape, dtype, chunks, compressor="blosc")[*map(slice, chunks)] = block
    first = path.joinpath("c", *"0" * len(shape))
    for index in list(np.ndindex(*(-(-s // c) for s, c in zip(shape, chunks, strict=True))))[1:]:
        (name := path.joinpath("c", *map(str, index))).parent.mkdir(parents=True, exist_ok=True)
        os.link(first, name)
    return block


def random_case(seed, nbytes):
    """A shape of about that size, a type, chunks, and a path of views."""
    draw = random.Random(seed)
    dtype = np.dtype(draw.choice(["u1", "u2", "i4", "f4", "f8"]))
    weights = [draw.uniform(0.5, 1.5) for _ in "zyx"]
    shape = [round((nbytes / dtype.itemsize) ** (w / sum(weights))) for w in weights]
    while True:
        chunks = [min(size, draw.choice([1, 5, 32, 100, size])) for size in shape]
        count = math.prod(-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True))
        if math.prod(chunks) * dtype.itemsize <= _LARGEST_CHUNK_BYTES and count <= _MOST_CHUNKS:
            break
    views = [
        "transpose_" + "+".join(draw.sample("zyx", 3)),
        "transpose_" + "+".join(draw.sample("zyx", 3)),
        f"flip_{draw.choice('zyx')}",
        f"{draw.choice('zyx')}_1-_step{draw.choice([1, 2, 3])}",
        f"as_{draw.choice(['uint8', 'int16', 'float32', 'float64'])}",
        "unpack",
        "window_0to80",
        f"bin_{draw.choice([2, 3, 16])}_{draw.choice(['mean', 'max', 'median', 'mode'])}",
    ]
    chain = draw.sample(views, draw.randint(1, 3))
    chain += [f"project_{draw.choice('zyx')}_{draw.choice(['max', 'mean'])}"] * (
        draw.random() < 0.2
    )
    return tuple(shape), dtype, tuple(chunks), "/".join(chain)
