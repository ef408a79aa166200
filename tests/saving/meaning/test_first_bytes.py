"""A misfit is refused at the write that shows it, and nothing else is."""

import io

import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from fsmount.errors import RefusedSaveError
from tests.support.saving import noise
from tests.support.staging import as_imagej_tiff, as_npy, as_tiff

VALUES = noise((6, 40, 50))
PIECE = 1001


class Checked(io.RawIOBase):
    """A file that does after each write what a mount does."""

    def __init__(self, saver, path):
        self.destination, self.spool, self.position = saver.destination(path), saver.spool(), 0

    def seek(self, offset, whence=0):
        self.position = offset + (0, self.position, self.spool.size)[whence]
        return self.position

    def read(self, size):
        data = self.spool.read(self.position, self.position + size)
        self.position += len(data)
        return data

    def write(self, data):
        data = bytes(data)
        for at in range(0, len(data), PIECE):
            start, piece = self.position, data[at : at + PIECE]
            self.spool.write(start, piece)
            self.position += len(piece)
            self.destination.check(self.spool, range(start, self.position))
        return len(data)


@pytest.fixture(autouse=True)
def array(root):
    return zarr.create_array(root / "a", data=VALUES * 0)


def with_late(value, dtype):
    values = VALUES.astype(dtype)
    values[3, 0, 0] = value
    return values


MISFITS = {
    "npy shape": ("data.npy", as_npy(VALUES[1:]), "its shape is", 0),
    "npy text": ("data.npy", as_npy(VALUES.astype("U5")), "cannot be stored", 0),
    "npy value": ("data.npy", as_npy(with_late(-1, ">i4")), "value -1", 24000),
    "npy longer": ("data.npy", as_npy(VALUES) * 2, "bytes", 24000),
    "widened": ("as_float32/z_0-6/data.npy", as_npy(with_late(0.5, "f4")), "value 0.5", 24000),
    "raw longer": ("data.raw", VALUES.tobytes() * 2, "instead of 24000", 24000),
    "raw value": ("as_int32/data.raw", with_late(-1, "i4").tobytes(), "value -1", 24000),
    "tiff width": ("data.tif", as_tiff(VALUES[..., 1:]), "its shape is", 0),
    "tiff turned": ("data.tif", as_tiff(VALUES.transpose(0, 2, 1)), "its shape is", 0),
    "tiff planes": ("data.tif", as_tiff(VALUES[1:]), "its shape is", 0),
    "imagej planes": ("data.tif", as_imagej_tiff(VALUES[1:], "ZYX"), "its shape is", 0),
    "tiff value": ("data.tif", as_tiff(with_late(0.5, "f4")), "value 0.5", 24000),
    "no tiff": ("data.tif", as_npy(VALUES), "not a TIFF", 0),
}


@pytest.mark.parametrize("case", MISFITS)
def test_a_misfit_is_refused_as_soon_as_it_shows(saver, case):
    name, data, reason, offset = MISFITS[case]
    file = Checked(saver, f"a/{name}")
    with pytest.raises(RefusedSaveError, match=reason):
        file.write(data)
    assert offset < file.position <= offset + 2 * PIECE


@pytest.mark.parametrize("values", [VALUES[1:], with_late(0.5, "f4")], ids=["shape", "value"])
def test_tifffile_hears_of_it_though_its_directory_comes_last(saver, values):
    with pytest.raises(RefusedSaveError):
        tifffile.imwrite(Checked(saver, "a/data.tif"), values)


def plane_by_plane(contiguous, **settings):
    def write(file):
        with tifffile.TiffWriter(file, **settings) as tiff:
            for plane in VALUES.astype("f4"):
                tiff.write(plane, contiguous=contiguous)

    return write


def by_pillow(file):
    first, *others = map(Image.fromarray, VALUES.astype("f4"))
    first.save(file, "TIFF", save_all=True, append_images=others)


WRITERS = {
    "npy": lambda file: np.save(file, np.asfortranarray(VALUES.astype(">f8"))),
    "whole": lambda file: tifffile.imwrite(file, VALUES.astype("f8"), byteorder=">", bigtiff=True),
    "compressed": lambda file: tifffile.imwrite(file, VALUES.astype("f4"), compression="zlib"),
    "appended": plane_by_plane(True),
    "appended for ImageJ": plane_by_plane(True, imagej=True),
    "images of OME": plane_by_plane(False, ome=True),
    "series": plane_by_plane(False),
    "pillow": by_pillow,
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_file_that_will_fit_is_never_refused_on_its_way(saver, array, writer):
    file = Checked(saver, "a/data.npy" if writer == "npy" else "a/data.tif")
    WRITERS[writer](file)
    with saver.committing() as transaction:
        file.destination.stage(file.spool, transaction, None)
    np.testing.assert_array_equal(array[...], VALUES)
