"""The kernel's sources under AddressSanitizer and UBSan, fed with real chunks and damaged ones."""

import gzip
import io
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numcodecs
import numpy as np
import pytest
import tensorstore
from PIL import Image

from tests.support import kernel_fuzzer
from tests.support.needs import IS_LONG, require

STORE = Path(__file__).parents[3] / "store"
SOURCES = {
    "native": sorted(STORE.glob("codecs/kernel/*.c")),
    "_scan": [STORE / "drivers/parquet/pages/_scan.c"],
}
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
ROUNDS = 10_000 if IS_LONG else 300
IN_MEMORY = {"kvstore": "memory://", "create": True}


def sample(data, values, compressor, swap=0, block=None):
    how = {"compressor": compressor, "swap": swap, "block": block}
    return {"data": bytes(data), "values": values, **how}


def patterned(rng, shape, dtype):
    """Runs and noise, so that every codec both finds matches and stores literals."""
    runs = np.repeat(rng.integers(0, 200, np.prod(shape)), 7)[: np.prod(shape)].reshape(shape)
    return np.where(rng.random(shape) < 0.1, rng.integers(0, 200, shape), runs).astype(dtype)


def blosc_samples(rng):
    # TensorStore has Snappy, which numcodecs lacks. Small blocks give a chunk several.
    codecs = ["blosclz", "lz4", "lz4hc", "snappy", "zlib", "zstd"]
    for (name, shuffle), dtype in zip(
        itertools.product(codecs, range(3)), itertools.cycle(["<u2", "<f4", "|u1", "<i8"])
    ):
        values = patterned(rng, (5, 21, 32), dtype)
        settings = {"id": "blosc", "cname": name, "shuffle": shuffle, "blocksize": 1024}
        metadata = {"shape": values.shape, "chunks": values.shape, "dtype": dtype}
        spec = {"driver": "zarr", "metadata": metadata | {"compressor": settings}, **IN_MEMORY}
        (array := tensorstore.open(spec).result()).write(values).result()
        yield f"blosc {name} {shuffle}", sample(array.kvstore["0.0.0"], values, "blosc")
    values = patterned(rng, (3, 200, 64), "u2")
    for name, level in {"stored": 0, "in split blocks": 1}.items():
        encoded = numcodecs.Blosc("lz4", level).encode(values)
        yield f"blosc {name}", sample(encoded, values, "blosc")


def stream_samples(rng):
    values = patterned(rng, (6, 9, 32), "u2")
    for name, codec in {
        "zstd": numcodecs.Zstd(),
        "zstd with a checksum": numcodecs.Zstd(19, checksum=True),
        "gzip": numcodecs.GZip(),
        "gzip as zlib": numcodecs.Zlib(),
    }.items():
        yield name, sample(codec.encode(values), values, name[:4])
    frames = b"".join(map(numcodecs.Zstd().encode, values.byteswap()))
    yield "zstd in frames, big-endian", sample(frames, values, "zstd", swap=2)
    shuffled = numcodecs.Shuffle(2).encode(values.byteswap())
    yield "raw, shuffled", sample(shuffled, values, "shuffle+raw", swap=2)
    yield "gzip, shuffled", sample(gzip.compress(shuffled), values, "shuffle+gzip", swap=2)
    yield "raw", sample(values.tobytes(), values, "raw")
    yield "raw, big-endian", sample(values.byteswap().tobytes(), values, "raw", swap=2)


def segmentation_samples(rng):
    for dtype, labels, block in [
        ("uint64", 1, (8, 8, 8)),
        ("uint32", 2, (8, 8, 8)),
        ("uint64", 4, (2, 3, 5)),
        ("uint64", 12, (8, 8, 8)),
        ("uint32", 100, (4, 4, 16)),
        ("uint64", 5000, (8, 8, 8)),
    ]:
        values = rng.choice(rng.integers(1, np.iinfo(dtype).max, labels, dtype), (2, 9, 10, 19))
        scale = {"size": [19, 10, 9], "chunk_size": [19, 10, 9], "resolution": [1, 1, 1]}
        scale |= {"key": "s", "encoding": "compressed_segmentation"}
        spec = {
            "driver": "neuroglancer_precomputed",
            "multiscale_metadata": {"type": "image", "data_type": dtype, "num_channels": 2},
            "scale_metadata": scale | {"compressed_segmentation_block_size": block[::-1]},
        }
        (array := tensorstore.open(spec | IN_MEMORY).result()).write(values.T).result()
        data = array.kvstore["s/0-19_0-10_0-9"]
        yield f"{labels} labels", sample(data, values, "raw", block=block)
    yield "labels in gzip", sample(gzip.compress(data), values, "gzip", block=block)


def png_samples(rng):
    for shape in [(1, 1), (13, 17), (13, 17, 3), (13, 17, 4)]:
        values = patterned(rng, shape, "u1")
        Image.fromarray(values).save(file := io.BytesIO(), "PNG", dpi=(72, 72))
        yield f"png {shape}", sample(file.getvalue(), values, "png")


def build(folder):
    headers = f"-I{sysconfig.get_path('include')}"
    flags = ["-O1", "-g1", "-shared", "-fPIC", "-Wall", "-Wextra", headers, *SANITIZERS]
    libraries = ["-lblosc", "-ldeflate", "-lm", "-lzstd"]
    for name, sources in SOURCES.items():
        command = ["gcc", *flags, *sources, *libraries, "-o", folder / f"{name}.so"]
        subprocess.run(command, check=True)


@pytest.mark.timeout(3600 if IS_LONG else 300)
def test_no_damage_leads_the_kernel_astray(tmp_path):
    require(shutil.which("gcc"), "gcc")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    require(os.path.isabs(runtime), "libasan")
    build(tmp_path)
    seed = int(os.environ.get("FSMOUNT_TEST_SEED", "0"))
    rng = np.random.default_rng(seed)
    kinds = blosc_samples, stream_samples, segmentation_samples, png_samples
    samples = {name: each for kind in kinds for name, each in kind(rng)}
    (tmp_path / "samples.pickle").write_bytes(pickle.dumps(samples))
    (tmp_path / "last").write_text("before the first case")

    # Python frees little at exit, and its own allocator would hide overruns.
    variables = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, "-P", kernel_fuzzer.__file__, tmp_path, str(seed), str(ROUNDS)]
    result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    assert result.returncode == 0, f"{(tmp_path / 'last').read_text()}\n{result.stderr}"
    outcomes = json.loads(result.stdout)
    assert all(set(outcomes[name]) == {"decoded", "refused"} for name in samples), outcomes
