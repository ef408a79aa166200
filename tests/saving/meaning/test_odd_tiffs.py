"""TIFFs that are half written or damaged are refused or kept as files, and pyramids are saved."""

import contextlib
import io

import numpy as np
import pytest
import tifffile
import zarr

from fsmount.errors import RefusedSaveError
from fsmount.store.writing.transactions.transaction import Transaction
from tests.support import volumes
from tests.support.needs import IS_LONG
from tests.support.programs.bioformats import bfconvert
from tests.support.saving import commits, noise
from tests.support.staging import as_imagej_tiff, as_tiff, written_by

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
STACK = noise((2, 32, 48))
PYRAMID = ["-noflat", "-pyramid-resolutions", "3", "-pyramid-scale", "2"]


@pytest.mark.parametrize(
    ("series", "options"),
    [(1, []), (1, ["-tilex", "16", "-tiley", "16"]), (2, ["-bigtiff", "-compression", "LZW"])],
    ids=["strips", "tiles", "two series in a compressed BigTIFF"],
)
def test_bfconvert_writes_a_pyramid(mount, root, tmp_path, series, options):
    stacks = [noise((2, 2, 64, 128), seed) for seed in range(series)]
    with tifffile.TiffWriter(tmp_path / "in.ome.tif") as tiff:
        for stack in stacks:
            tiff.write(stack, metadata={"axes": "CZYX"})
    mounted = mount(root, "writable")
    bfconvert(tmp_path / "in.ome.tif", mounted / "a.ome.tif", *PYRAMID, *options)
    for number, stack in enumerate(stacks):
        path = f"a/{number}/0" if series > 1 else "a/0"
        np.testing.assert_array_equal(zarr.open_array(root / path, mode="r")[...], stack)
    with tifffile.TiffFile(mount(root) / "a.ome.tif") as tiff:
        np.testing.assert_array_equal([each.asarray() for each in tiff.series], stacks)
    assert commits(mounted)["refused"] == []
    assert len((mounted / ".history/log.txt").read_text().splitlines()) == 1


def test_bfconvert_writes_a_pyramid_over_an_image(lab, tmp_path):
    volumes.ome_image(lab.store("a"), volumes.pyramid_of(STACK * 0), chunk=32)
    tifffile.imwrite(tmp_path / "in.ome.tif", STACK, metadata={"axes": "ZYX"})
    bfconvert(tmp_path / "in.ome.tif", lab / "a/data.ome.tif", *PYRAMID)
    np.testing.assert_array_equal(lab.group("a")["0"][...], STACK)


def with_levels(file):
    with tifffile.TiffWriter(file, ome=True) as tiff:
        tiff.write(STACK, subifds=1, metadata={"axes": "ZYX"})
        tiff.write(STACK[:, ::2, ::2], subfiletype=1)


def with_unlisted_pages():
    """OME-XML that names only the first two pages, as Bio-Formats has it for a pyramid."""
    with tifffile.TiffFile(io.BytesIO(as_tiff(STACK, ome=True, metadata={"axes": "ZYX"}))) as tiff:
        described = tiff.ome_metadata
    with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
        tiff.write(STACK, description=described, metadata=None, compression="zlib")
        tiff.write(STACK[:, ::2, ::2], subfiletype=1, metadata=None, compression="zlib")
    return file.getvalue()


def test_reduced_pages_that_belong_to_no_image_are_left_out(saver):
    saver.save("a.ome.tif", with_unlisted_pages())
    np.testing.assert_array_equal(tifffile.imread(io.BytesIO(saver.read("a.ome.tif"))), STACK)


WHOLE = {
    "pyramid": written_by(with_levels),
    "unlisted pages": with_unlisted_pages(),
    "imagej": as_imagej_tiff(STACK, "ZYX", 0.5),
    "tiles": as_tiff(STACK, tile=(16, 16), compression="zlib", bigtiff=True),
    "colour": as_tiff(noise((8, 8, 3), dtype="u1"), metadata=None),
}


def damaged(data):
    """With each field of each directory blank or wrong, as while it is being written."""
    with tifffile.TiffFile(io.BytesIO(data)) as tiff:
        pages = [page.aspage() for page in tiff.pages]
        pages += [inner.aspage() for page in pages for inner in page.pages or ()]
        word = tiff.tiff.offsetsize
        tags = [tag for page in pages for tag in page.tags]
    for page in pages:
        yield data[: page.offset]
    for tag in tags:
        fields = (0, 2), (2, 2), (4, word), (4 + word, word)
        for start, size in ((tag.offset + at, size) for at, size in fields):
            for value in (0, 1, 2, 5, 11, 255) if IS_LONG else (0, 11):
                yield data[:start] + value.to_bytes(size, "little") + data[start + size :]


@pytest.mark.parametrize("name", WHOLE)
def test_damage_is_never_an_internal_error(saver, name):
    saver.save("b.tif", WHOLE[name])
    for data in damaged(WHOLE[name]):
        for path in ("a.tif", "b/data.tif"):
            destination, spool = saver.destination(path), saver.spool(data)
            with contextlib.suppress(RefusedSaveError), Transaction(saver.engine) as transaction:
                destination.check(spool, range(len(data)))
                destination.stage(spool, transaction, None)
