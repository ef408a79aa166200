"""What the daemon asks a parser's process. It names these functions, and so never loads h5py."""

import numpy as np

from fsmount.store.drivers.files.hdf5.facts import Elsewhere, Facts
from fsmount.store.drivers.files.parser_process import OpenFile


def look(file: OpenFile, path: bytes) -> Facts | Elsewhere | None:
    from fsmount.store.drivers.files.hdf5.library import objects

    return objects.look(file, path)


def values(file: OpenFile, path: bytes, box: tuple[range, ...]) -> np.ndarray:
    from fsmount.store.drivers.files.hdf5.library import objects

    return objects.values(file, path, box)
