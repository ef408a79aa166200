"""The tree of a source with no kernel in between, for tests that try thousands of paths."""

import contextlib
import functools
import io

import numpy as np
import tensorstore

from fsmount.config.options import Options
from fsmount.paths.base import Source
from fsmount.paths.stored import top_of
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.kv.opening import open_store
from fsmount.store.runtime.engine import Engine
from fsmount.tree.folders import DatasetFolder


class Tree:
    def __init__(self, location, engine):
        options = Options()
        source = Source(
            open_catalog(open_store(str(location), options.for_store()), engine), options
        )
        self.top = DatasetFolder(top_of(source))

    def node(self, path):
        steps = filter(None, path.split("/"))
        return functools.reduce(lambda folder, name: folder.child(name), steps, self.top)

    def read(self, path, step=None):
        """The whole file, in consecutive reads of `step` bytes that go as the kernel's do."""
        content = self.node(path).content()
        step = step or content.size or 1
        starts = range(0, content.size, step)
        return b"".join(read_range(content, at, min(at + step, content.size)) for at in starts)

    def load(self, folder=""):
        return np.load(io.BytesIO(self.read(f"{folder}/data.npy")))


def read_range(content, start, stop):
    data = content.read(start, stop, wait=False)
    return bytes(content.read(start, stop, wait=True) if data is None else data)


def new_engine(state_dir, **settings):
    return contextlib.closing(Engine(state_dir=state_dir, **settings))


def create_array(path, shape, dtype, chunks, *, shards=None, compressor=None, **metadata):
    """An empty Zarr v3 array. TensorStore writes small chunks far faster than zarr-python."""
    codecs = [{"name": "bytes", "configuration": {"endian": "little"}}]
    codecs += [{"name": compressor}] if compressor else []
    if shards:
        inner = {"chunk_shape": chunks, "codecs": codecs}
        codecs = [{"name": "sharding_indexed", "configuration": inner}]
    grid = {"name": "regular", "configuration": {"chunk_shape": shards or chunks}}
    layout = {"shape": shape, "data_type": np.dtype(dtype).name, "chunk_grid": grid}
    spec = {
        "driver": "zarr3",
        "kvstore": {"driver": "file", "path": str(path)},
        "context": {"file_io_sync": False},
        "metadata": layout | {"codecs": codecs} | metadata,
    }
    return tensorstore.open(spec, create=True, delete_existing=True).result()


def write_array(path, values, chunks=None, **settings):
    array = create_array(path, values.shape, values.dtype, chunks or values.shape, **settings)
    array.write(values).result()
    return values


def noise(shape, dtype="uint16", seed=0):
    """No zeros, so that every chunk is stored and none can pass for fill."""
    most = 100 if np.dtype(dtype).itemsize == 1 else 1000
    return np.random.default_rng(seed).integers(1, most, shape).astype(dtype)
