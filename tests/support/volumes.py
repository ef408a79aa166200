"""Small N5, precomputed and OME-Zarr volumes, and reading and writing them without a mount."""

import json

import numpy as np
import tensorstore
import zarr

from fsmount.paths.array_views import apply_view
from fsmount.store.arrays.array import Patch
from fsmount.store.arrays.selection import everything
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.opening import open_store
from fsmount.store.writing.transactions.committer import Committer
from fsmount.store.writing.transactions.transaction import Transaction

HEMIBRAIN_SHARDING = {
    "@type": "neuroglancer_uint64_sharded_v1",
    "hash": "identity",
    "preshift_bits": 9,
    "minishard_bits": 6,
    "shard_bits": 15,
    "data_encoding": "gzip",
    "minishard_index_encoding": "gzip",
}


def noise(shape, dtype, *, most=100, seed=0):
    return np.random.default_rng(seed).integers(1, most, shape).astype(dtype)


def _open(driver, path, **spec):
    context = {"file_io_sync": False}
    spec = {"driver": driver, "kvstore": f"{path.as_uri()}/", "context": context, **spec}
    is_new = "metadata" in spec or "scale_metadata" in spec
    return tensorstore.open(spec, create=is_new, open=not is_new).result().T


def n5(path, shape=None, dtype="uint16", chunks=None, compression=None, **attributes):
    """TensorStore's handle, slowest axis first. With a shape, of a new dataset."""
    if shape is None:
        return _open("n5", path)
    metadata = {
        "dimensions": shape[::-1],
        "blockSize": (chunks or shape)[::-1],
        "dataType": dtype,
        "compression": compression or {"type": "raw"},
    }
    return _open("n5", path, metadata=metadata | attributes)


def precomputed(path, shape=None, dtype="uint8", *, level=0, kind="image", **scale):
    """The same, as c, z, y, x and counting from 0. `scale` is as in `info`: x, y, z."""
    if shape is None:
        return _open("neuroglancer_precomputed", path, scale_index=level).translate_to[0]
    scale = {"encoding": "raw", "resolution": [8, 8, 8], "chunk_size": [8, 8, 4], **scale}
    return _open(
        "neuroglancer_precomputed",
        path,
        multiscale_metadata={"type": kind, "data_type": dtype, "num_channels": shape[0]},
        scale_metadata={"size": shape[:0:-1], **scale},
    ).translate_to[0]


def ome_image(path, levels, names="zyx", *, version=3, scales=None, chunk=4, **multiscale):
    """`levels` are NumPy arrays. Without `scales`, each halves the last two axes."""
    group = zarr.create_group(path, zarr_format=version)
    datasets = []
    for number, values in enumerate(levels):
        chunks = (chunk,) * values.ndim
        group.create_array(str(number), data=values, chunks=chunks)
        halved = [1.0] * (len(names) - 2) + [0.5 * 2**number] * 2
        scale = {"type": "scale", "scale": scales[number] if scales else halved}
        datasets.append({"path": str(number), "coordinateTransformations": [scale]})
    kinds = {"t": {"type": "time", "unit": "second"}, "c": {"type": "channel"}}
    space = {"type": "space", "unit": "micrometer"}
    axes = [{"name": name, **kinds.get(name, space)} for name in names]
    ome = {"multiscales": [{"axes": axes, "datasets": datasets, **multiscale}]}
    group.attrs.update({"ome": {"version": "0.5", **ome}} if version == 3 else ome)
    return group


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def catalog_of(engine, source):
    return open_catalog(open_store(str(source), StoreOptions()), engine)


def open_array(engine, source, path="", views=""):
    array = catalog_of(engine, source).open(path)
    for name in filter(None, views.split("/")):
        array = apply_view(array, name)
    return array


def read(array):
    return array.read(everything(array.shape))


def write(array, values, mask=None):
    values = np.broadcast_to(np.asarray(values, array.dtype), array.shape)
    with Transaction(array.engine) as transaction:
        array.write(transaction, everything(array.shape), Patch(values, mask))
        Committer(array.engine).commit(transaction)


def _halved(values, method="mean", *, round_down=False):
    coarse = tensorstore.downsample(tensorstore.array(values), [1, 2, 2], method).read().result()
    return coarse[:, : values.shape[1] // 2, : values.shape[2] // 2] if round_down else coarse


def pyramid_of(values, method="mean", **rounding):
    middle = _halved(values, method, **rounding)
    return [values, middle, _halved(middle, method, **rounding)]


def assert_levels(path, expected):
    for number, values in enumerate(expected):
        np.testing.assert_array_equal(zarr.open_array(path / str(number))[...], values)
