"""NRRD, NIfTI and MRC files as sources, against the libraries that write them."""

import bz2
import gzip
import json
import os
from types import SimpleNamespace

import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
from nibabel.eulerangles import euler2mat

import fsmount
from tests.support.needs import long_only
from tests.support.saving import noise

VALUES = noise((4, 5, 6), dtype="int16")
MIRRORED = nibabel.affines.from_matvec(euler2mat(0.3, 0.1, -0.2) * [-0.5, 0.75, 2], [90, -120, -70])


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    root = tmp_path_factory.mktemp("volumes")
    return SimpleNamespace(root=root, mount=module_mount(root, "ttl=0"))


@pytest.fixture
def at(served, tmp_path):
    (served.root / tmp_path.name).mkdir()
    return SimpleNamespace(disk=served.root / tmp_path.name, mount=served.mount / tmp_path.name)


def info(at, name):
    return json.loads((at.mount / f"{name}.views/info.json").read_text())


def assert_holds(at, name, values):
    found = np.load(at.mount / f"{name}.views/data.npy")
    assert found.dtype == values.dtype.newbyteorder("<")
    np.testing.assert_array_equal(found, values)


def places(path):
    """Where ITK finds each value, which occurs once."""
    image = SimpleITK.ReadImage(path)
    values = SimpleITK.GetArrayFromImage(image)
    return {
        int(value): image.TransformIndexToPhysicalPoint(index[::-1])
        for index, value in np.ndenumerate(values)
    }


@pytest.mark.parametrize("name", ["a.nrrd", "a.nhdr"])
@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
def test_nrrd_in_each_encoding(at, name, encoding):
    values = (noise((3, 40, 50)) / 8).astype(">f4")
    nrrd.write(str(at.disk / name), values, {"encoding": encoding}, index_order="C")
    assert_holds(at, name, values)


def test_nrrd_keeps_its_text_and_its_units(at):
    header = (
        "NRRD0004\r\n# by Zoë\r\ntype: short\r\ndimension: 3\r\nsizes: 6 5 4\r\nendian: little\r\n"
        'encoding: raw\r\nspacings: 0.5 0.5 3\r\nunits: "µm" "µm" "s"\r\n'
        "kinds: domain domain time\r\ntype:=温度: high\r\n\r\n"
    )
    (at.disk / "a.nrrd").write_bytes(header.encode() + VALUES.tobytes())
    assert_holds(at, "a.nrrd", VALUES)
    facts = info(at, "a.nrrd")
    assert (facts["axes"], facts["units"]) == (["t", "y", "x"], ["s", "µm", "µm"])
    assert facts["attributes"] == {"nrrd_header": {"#": ["by Zoë"], "type": "温度: high"}}


def test_detached_values_stay_within_the_source(tmp_path):
    (tmp_path / "in").mkdir()
    VALUES.tofile(tmp_path / "a.raw")
    fields = "type: short\ndimension: 3\nsizes: 6 5 4\nendian: little\nencoding: raw"
    (tmp_path / "in/a.nhdr").write_text(f"NRRD0004\n{fields}\ndata file: ../a.raw\n")
    with pytest.raises(fsmount.Error, match="allow_refs"):
        fsmount.open(tmp_path / "in/a.nhdr")
    allowed = fsmount.open(tmp_path / "in/a.nhdr", allow_refs=str(tmp_path))
    np.testing.assert_array_equal(allowed[...], VALUES)


def test_new_detached_values_show_at_the_next_open(tmp_path, mount):
    at = SimpleNamespace(disk=tmp_path)
    nrrd.write(str(at.disk / "a.nhdr"), VALUES, {"encoding": "gzip"}, index_order="C")
    at.mount = mount(tmp_path).path
    assert_holds(at, "a.nhdr", VALUES)
    (data,) = at.disk.glob("a.raw*")
    data.write_bytes(gzip.compress((VALUES + 1).tobytes()))
    assert_holds(at, "a.nhdr", VALUES + 1)


@pytest.mark.parametrize(
    ("kind", "name", "order"),
    [
        (nibabel.Nifti1Image, "a.nii", ">"),
        (nibabel.Nifti2Image, "a.nii.gz", "<"),
        (nibabel.Nifti1Pair, "a.hdr", "<"),
    ],
)
def test_nifti_with_scaling_and_units(at, kind, name, order):
    header = kind.header_class(endianness=order)
    image = kind(np.random.default_rng(0).normal(size=(6, 5, 4, 3)), MIRRORED, header)
    image.set_data_dtype("int16")
    image.header.set_xyzt_units("mm", "msec")
    image.header["pixdim"][4] = 800
    nibabel.save(image, at.disk / name)
    image, view = nibabel.load(at.disk / name), at.mount / f"{name}.views"
    assert_holds(at, name, np.asarray(image.dataobj.get_unscaled()).T)
    np.testing.assert_allclose(np.load(view / "unpack/data.npy"), image.get_fdata().T, atol=1e-6)
    again = nibabel.load(view / "data.nii")
    np.testing.assert_allclose(again.get_fdata(), image.get_fdata(), atol=1e-6)
    for affine in (again.get_sform(), again.get_qform()):
        np.testing.assert_allclose(affine, MIRRORED, atol=1e-5)
    assert again.header.get_xyzt_units() == ("mm", "sec")
    assert again.header["pixdim"][4] == pytest.approx(0.8)


def test_nifti_in_colour(at):
    rgb = noise((4, 5, 6, 3), dtype="uint8")
    packed = rgb.view([(name, "u1") for name in "RGB"])[..., 0].T
    nibabel.save(nibabel.Nifti1Image(packed, np.eye(4)), at.disk / "a.nii")
    assert_holds(at, "a.nii", rgb)
    assert (np.asarray(nibabel.load(at.mount / "a.nii.views/data.nii").dataobj) == packed).all()


@pytest.mark.parametrize("name", ["a.nii", pytest.param("a.nrrd", marks=long_only)])
def test_each_voxel_of_a_scan_stays_where_it_is(tmp_path, mount, name):
    at = SimpleNamespace(disk=tmp_path)
    values = np.arange(VALUES.size, dtype="i2").reshape(VALUES.shape)
    nibabel.save(nibabel.Nifti1Image(values.T, MIRRORED), at.disk / "first.nii")
    SimpleITK.WriteImage(SimpleITK.ReadImage(at.disk / "first.nii"), at.disk / name)
    true = places(at.disk / name)
    fsmount.copy(fsmount.open(at.disk / name, "flip_x/y_1-4"), at.disk / "copy.zarr")
    fsmount.copy(fsmount.open(at.disk / name, "flip_z"), at.disk / "copy.ome.zarr")
    at.mount = mount(tmp_path).path
    views = (".", "flip_x/z_1-3", "transpose_x+z+y/flip_y")
    folders = [*(f"{name}.views/{view}" for view in views), "copy.zarr", "copy.ome.zarr"]
    paths = [f"{folder}/data.{suffix}" for folder in folders for suffix in ("nii", "nrrd")]
    for path in (*paths, f"{name}.views/y_3/data.nrrd", f"{name}.views/x_2/data.nii"):
        found = places(at.mount / path)
        expected = [true[value] for value in found]
        np.testing.assert_allclose([*found.values()], expected, atol=1e-3, err_msg=path)
    section = nibabel.load(at.mount / f"{name}.views/z_2/data.nii")
    np.testing.assert_allclose(section.affine @ [1, 3, 0, 1], MIRRORED @ [1, 3, 2, 1], atol=1e-3)
    assert "only data.nii and data.nrrd" in info(at, name)["notes"][0]


def test_no_orientation_is_made_up(at):
    nibabel.save(nibabel.Nifti1Image(VALUES.T, None), at.disk / "none.nii")
    nibabel.save(nibabel.Nifti1Image(VALUES.T, MIRRORED), at.disk / "a.nii")
    for view in ("none.nii.views", "a.nii.views/x_4+0+1"):
        header = nibabel.load(at.mount / view / "data.nii").header
        assert header["sform_code"] == header["qform_code"] == 0
    assert "no orientation" in info(at, "none.nii")["notes"][0]


@pytest.mark.parametrize("dtype", ["i1", ">i2", "<u2", ">f4", "f2", "c8"])
def test_mrc_in_each_mode(at, dtype):
    values = (noise((2, 4, 5, 6)) % 100).astype(dtype)
    with mrcfile.new(at.disk / "a.mrc") as file:
        file.set_data(values)
        file.set_extended_header(np.frombuffer(b"extended" * 10, "V1"))
        file.voxel_size = 1.5, 2, 2.5
    assert_holds(at, "a.mrc", values)
    assert info(at, "a.mrc")["scale"][1:] == [2.5, 2, 1.5]


def test_mrc_with_its_axes_in_another_order(at):
    with mrcfile.new(at.disk / "a.map.gz", VALUES, compression="gzip") as file:
        header = file.header
        header.mapc, header.mapr, header.maps, header.nxstart = 3, 1, 2, -2
        file.voxel_size = 1, 2, 3
    with mrcfile.open(at.mount / "a.map.gz.views/data.mrc") as file:
        np.testing.assert_array_equal(file.data, VALUES.transpose(2, 0, 1))
        np.testing.assert_allclose(file.voxel_size.tolist(), (1, 2, 3))
        np.testing.assert_allclose(file.header.origin.tolist(), (0, 0, -6))


def test_the_unsigned_bytes_of_itk_in_mrc(at):
    values = noise((4, 5, 6), dtype="uint8")
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(values), at.disk / "a.mrc")
    assert_holds(at, "a.mrc", values)


def test_bad_files_are_errors_that_name_them(at):
    nibabel.save(nibabel.Nifti1Image(VALUES.T, MIRRORED), at.disk / "a.nii")
    whole = (at.disk / "a.nii").read_bytes()
    causes = {"cut.nii": "cut short", "b.nii": "not a NIfTI", "b.nrrd": "not an", "b.mrc": "not an"}
    for name, cause in causes.items():
        (at.disk / name).write_bytes(whole[:-1] if name == "cut.nii" else b"some text\n" * 200)
        assert name in (error := info(at, name)["error"])
        assert cause in error
    stored = gzip.compress(whole, 0)
    (at.disk / "cut.nii.gz").write_bytes(stored[:-20])
    (at.disk / "flipped.nii.gz").write_bytes(stored[:-20] + b"?" + stored[-19:])
    for name in ("cut.nii.gz", "flipped.nii.gz"):
        with pytest.raises(fsmount.Error, match=name):
            np.asarray(fsmount.open(at.disk / name)[0])


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress])
def test_one_stream_may_follow_another(at, compress):
    mrcfile.write(at.disk / "a.mrc", VALUES)
    whole = (at.disk / "a.mrc").read_bytes()
    (at.disk / "b.mrc").write_bytes(compress(whole[:1100]) + compress(whole[1100:]))
    assert_holds(at, "b.mrc", VALUES)


def test_a_stream_larger_than_memory_is_fetched_once(tmp_path, web, mount):
    """It does not shrink, so the bytes that are fetched count those that are decoded."""
    plane = noise((1024, 1024), dtype="uint8")
    header = "NRRD0004\ntype: uint8\ndimension: 3\nsizes: 1024 1024 96\nencoding: gzip\n\n"
    with open(tmp_path / "a.nrrd", "wb") as file:
        file.write(header.encode())
        with gzip.GzipFile(fileobj=file, mode="wb", compresslevel=0) as stream:
            for z in range(96):
                stream.write(plane + z)
    top = mount(f"{web.url}/a.nrrd", "memory=64M", "spill_size=0").path
    with open(top / "data.raw", "rb") as file:
        for z in range(96):
            assert file.read(plane.size) == (plane + z).tobytes()
    assert sum(sent for *_, sent in web.requests) < 1.2 * os.path.getsize(tmp_path / "a.nrrd")
    web.requests.clear()
    np.testing.assert_array_equal(np.load(top / "z_30/y_0-9/data.npy"), plane[:9] + 30)
    assert sum(sent for *_, sent in web.requests) < 12 << 20


def test_a_cut_gzip_stream_is_an_error_before_any_read(at):
    values = noise((12, 80, 50), dtype="int16")
    nibabel.save(nibabel.Nifti1Image(values.T, MIRRORED), at.disk / "a.nii.gz")
    nrrd.write(str(at.disk / "a.nrrd"), values.T)
    for suffix in ("nii.gz", "nrrd"):
        whole = (at.disk / f"a.{suffix}").read_bytes()
        (at.disk / f"cut.{suffix}").write_bytes(whole[:-5000])
        (at.disk / f"padded.{suffix}").write_bytes(whole + bytes(512))
        assert f"cut.{suffix}" in (error := info(at, f"cut.{suffix}")["error"])
        assert "cut short" in error
        assert_holds(at, f"padded.{suffix}", values)


def test_a_long_stream_is_suspected_and_then_found_to_be_cut(at):
    header = b"NRRD0004\ntype: uint8\ndimension: 3\nsizes: 1024 1024 96\nencoding: gzip\n\n"
    (at.disk / "a.nrrd").write_bytes(header + gzip.compress(noise((99, 99)).tobytes())[:-99])
    assert "probably cut short" in str(info(at, "a.nrrd")["notes"])
    with pytest.raises(OSError, match="Input/output"):
        (at.mount / "a.nrrd.views/z_0/data.raw").read_bytes()
    assert "cut short" in info(at, "a.nrrd")["error"]
