"""Folders of TIFF planes as one `stack/`."""

import json
import os
import subprocess

import numpy as np
import pytest
import rasterio
import tifffile
import zarr

import fsmount
from tests.support.mounts import fsmount as command
from tests.support.programs.ome_zarr_py import read_with_ome_zarr

PLANES = np.random.default_rng(0).integers(0, 60000, (12, 30, 20), dtype="u2")


def write_planes(folder, planes=PLANES, **settings):
    folder.mkdir(exist_ok=True)
    for number, plane in enumerate(planes, 1):
        tifffile.imwrite(folder / f"s{number}.tif", plane, **settings)


def test_zarr_and_ome_zarr_open_a_folder_of_planes(tmp_path, mount):
    metadata = {"unit": "um", "spacing": 3.0}
    write_planes(tmp_path, imagej=True, resolution=(4, 4), metadata=metadata)
    store = mount(tmp_path) / "stack/data.zarr"
    np.testing.assert_array_equal(zarr.open_group(store, mode="r")["0"][...], PLANES)
    (image,) = read_with_ome_zarr(store)
    np.testing.assert_array_equal(image.data[0].compute(), PLANES)
    assert [axis["name"] for axis in image.metadata["axes"]] == ["z", "y", "x"]
    assert image.metadata["coordinateTransformations"][0][0]["scale"] == [3, 0.25, 0.25]


def test_files_of_several_planes_are_time_points(tmp_path):
    volumes = PLANES.reshape(3, 4, 30, 20)
    write_planes(tmp_path, volumes, imagej=True, metadata={"axes": "ZYX"}, compression="zlib")
    stack = fsmount.open(tmp_path, "stack")
    assert stack.axes == ("t", "z", "y", "x")
    np.testing.assert_array_equal(stack[1:, ::2, 3:9], volumes[1:, ::2, 3:9])


def test_the_files_of_one_ome_tiff_are_not_stacked_again(tmp_path):
    ids = [f"urn:uuid:00000000-0000-0000-0000-00000000000{n}" for n in range(3)]
    blocks = "".join(
        f'<TiffData FirstZ="{n}" IFD="0" PlaneCount="1"><UUID FileName="z{n}.ome.tif">{each}</UUID>'
        "</TiffData>"
        for n, each in enumerate(ids)
    )
    for number, own in enumerate(ids):
        xml = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{own}">'
            '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" '
            'SizeX="20" SizeY="30" SizeZ="3" SizeC="1" SizeT="1">'
            f'<Channel ID="Channel:0:0" SamplesPerPixel="1"/>{blocks}</Pixels></Image></OME>'
        )
        path = tmp_path / f"z{number}.ome.tif"
        tifffile.imwrite(path, PLANES[number], description=xml, metadata=None, ome=False)
    np.testing.assert_array_equal(fsmount.open(tmp_path, "stack")[...], PLANES[:3], strict=True)


def test_maps_of_different_places_are_no_stack(tmp_path):
    def write(number, west):
        transform = rasterio.Affine(10, 0, west, 0, -10, 500)
        grid = {"width": 20, "height": 30, "crs": "EPSG:32633", "transform": transform}
        with rasterio.open(
            tmp_path / f"t{number}.tif", "w", count=1, dtype="uint16", **grid
        ) as file:
            file.write(PLANES[number], 1)

    write(0, west=100)
    write(1, west=100)
    np.testing.assert_array_equal(fsmount.open(tmp_path, "stack")[...], PLANES[:2])
    write(2, west=300)
    with pytest.raises(fsmount.NotFoundError, match=r"t2\.tif.*elsewhere on the map"):
        fsmount.open(tmp_path, "stack")


def test_planes_that_do_not_fit_make_no_stack(tmp_path, mount):
    for folder in ("gap", "shapes", "listed", "cut"):
        write_planes(tmp_path / folder, compression="zlib")
    (tmp_path / "gap/s5.tif").unlink()
    for folder in ("shapes", "listed"):
        tifffile.imwrite(tmp_path / folder / "s7.tif", PLANES[0].T, compression="zlib")
    os.truncate(tmp_path / "cut/s3.tif", 100)
    top = mount(tmp_path).path
    causes = {"gap": "no 5 follows s4.tif", "shapes": "its shape is (20, 30)", "cut": "s3.tif"}
    for folder, cause in causes.items():
        assert not (top / folder / "stack").exists()
        assert "stack" not in os.listdir(top / folder)
        answer = command("explain", top / folder / "stack", check=False)
        assert cause in answer.stdout + answer.stderr
    subprocess.run(["find", top / "listed"], check=True, timeout=100, capture_output=True)
    assert "s7.tif" in json.loads((top / "listed/stack/info.json").read_text())["error"]
    assert "stack" not in os.listdir(top / "listed")


def test_a_plane_that_changes_is_an_error_and_then_new(tmp_path, mount):
    write_planes(tmp_path, np.ones((40, 1024, 1024), "u1"))
    path = mount(tmp_path) / "stack/data.raw"
    with open(path, "rb", buffering=0) as file:
        assert file.read(1) == b"\1"
        tifffile.imwrite(tmp_path / "s40.tif", np.full((1024, 1024), 2, "u1"))
        with pytest.raises(OSError, match=r"Input/output|Stale"):
            os.pread(file.fileno(), 1, 39 << 20)
    assert path.read_bytes()[:: 1 << 20] == b"\1" * 39 + b"\2"


def test_listing_ten_thousand_tiffs_opens_none(tmp_path, mount):
    tifffile.imwrite(tmp_path / "first", PLANES[0])
    (folder := tmp_path / "planes").mkdir()
    for number in range(10_000):
        os.link(tmp_path / "first", folder / f"s{number}.tif")
    mounted = mount(folder)
    listed = subprocess.check_output(["ls", "-l", mounted.path], text=True, timeout=200)
    assert listed.count(".tif") == 10_000
    assert "stack" in listed
    assert mounted.status()["traffic"]["bytes_read"] == 0
    np.testing.assert_array_equal(np.load(mounted / "stack/z_9999/data.npy"), PLANES[0])
    assert mounted.status()["traffic"]["bytes_read"] > 0
