"""Writes an HDF5 file with every filter, and what h5py reads of it.

Run as a process of its own: other libraries bring their own libhdf5, which plug-ins may bind to.
"""

import sys
from pathlib import Path

import h5py
import hdf5plugin
import numpy as np

DTYPES = ["u1", "<i2", ">u2", "<f4", ">f8"]
FILTERS = {
    "gzip": {"compression": "gzip"},
    "shuffle": {"shuffle": True},
    "shuffle_gzip": {"compression": "gzip", "shuffle": True},
    "checked": {"compression": "gzip", "shuffle": True, "fletcher32": True},
    "szip": {"compression": "szip"},
    "lzf": {"compression": "lzf"},
    "scaleoffset": {"scaleoffset": 2, "compression": "gzip"},
    "blosc": hdf5plugin.Blosc(),
    "zstd": hdf5plugin.Zstd(),
    "shuffle_zstd": {**hdf5plugin.Zstd(), "shuffle": True},
    "lz4": hdf5plugin.LZ4(nbytes=500),
    "bzip2": hdf5plugin.BZip2(),
    **{f"bits_{name}": hdf5plugin.Bitshuffle(64, name) for name in ("none", "lz4", "zstd")},
}


def write(folder, number):
    random = np.random.default_rng(0)
    values = random.integers(0, 4, (40, 50)).astype(DTYPES[number])
    # These chunks will not compress, so the optional filters skip them.
    values[:21].view("u1")[...] = random.integers(0, 256, (21, values[0].nbytes))
    with h5py.File(folder / f"{number}.h5", "w") as file:
        for name, settings in FILTERS.items():
            stored = values[21:] if name == "scaleoffset" else values
            file.create_dataset(name, data=stored, chunks=(17, 19), **settings)
        assert file["lzf"].id.get_chunk_info(0).filter_mask
    with h5py.File(folder / f"{number}.h5") as file:
        np.savez(folder / f"{number}.npz", **{name: file[name][...] for name in file})


if __name__ == "__main__":
    for number in range(len(DTYPES)):
        write(Path(sys.argv[1]), number)
