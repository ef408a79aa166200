"""SimpleITK, nibabel, pynrrd and mrcfile save through a mount, and zarr-python reads the store."""

import contextlib
import errno
import gzip
import os
import shutil

import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
from nibabel.eulerangles import euler2mat
from nibabel.nifti1 import Nifti1Extension

from tests.support.mounts import fsmount
from tests.support.needs import long_only
from tests.support.saved_volumes import UNITS, VALUES, Group, serve
from tests.support.saving import noise

MIRRORED = nibabel.affines.from_matvec(euler2mat(0.3, 0.1, -0.2) * [-0.5, 0.75, 2], [90, -120, -70])


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    return serve(module_mount, tmp_path_factory)


@pytest.fixture
def group(served, tmp_path):
    return Group(served, tmp_path.name)


def by_itk(source, target, compress=False):
    image = sitk.Cast(sitk.ReadImage(source), sitk.sitkFloat32) + 1
    sitk.WriteImage(image, target, compress)


def by_nibabel(source, target):
    """The header says uint16, so nibabel scales the floats to fill that."""
    image = nibabel.load(source)
    nibabel.save(nibabel.Nifti1Image(image.get_fdata() + 1, image.affine, image.header), target)


def by_pynrrd(source, target, encoding="gzip"):
    values, header = nrrd.read(str(source))
    nrrd.write(str(target), values.astype(">i4") + 1, header | {"encoding": encoding})


def by_mrcfile(source, target):
    mrcfile.write(target, mrcfile.read(source) + np.float32(1), overwrite=True)


WRITERS = {
    "itk-nrrd": ("nrrd", by_itk),
    "itk-gzip-nrrd": ("nrrd", lambda *paths: by_itk(*paths, compress=True)),
    "itk-nii": ("nii", by_itk),
    "itk-nii.gz": ("nii.gz", by_itk),
    "itk-mrc": ("mrc", by_itk),
    "nibabel": ("nii", by_nibabel),
    "nibabel-gz": ("nii.gz", by_nibabel),
    "pynrrd": ("nrrd", by_pynrrd),
    "pynrrd-bzip2": ("nrrd", lambda *paths: by_pynrrd(*paths, "bzip2")),
    "pynrrd-text": ("nrrd", lambda *paths: by_pynrrd(*paths, "ascii")),
    "mrcfile": ("mrc", by_mrcfile),
}


def each_writer(*but):
    """A short run leaves some out."""
    cases = [pytest.param(*v, id=k, marks=[long_only] * (k in but)) for k, v in WRITERS.items()]
    return pytest.mark.parametrize(("suffix", "write"), cases)


@each_writer("itk-nrrd", "itk-nii.gz", "nibabel", "pynrrd")
def test_a_view_is_read_and_saved_over(group, suffix, write):
    write(path := group / f"a/flip_y/z_1-3/data.{suffix}", path)
    expected = VALUES.copy()
    expected[1:3] += 1
    group.assert_holds("a", expected)
    assert dict(group.stored("a").attrs) == {"dimension_units": UNITS}


@each_writer("itk-gzip-nrrd", "itk-nii", "itk-mrc", "nibabel-gz", "pynrrd-bzip2", "pynrrd-text")
def test_a_new_name_makes_an_image_and_reads_back(group, tmp_path, suffix, write):
    source = group / f"a/flip_y/z_1-3/data.{suffix}"
    for target in (group / f"b.{suffix}", tmp_path / f"b.{suffix}"):
        write(source, target)
    stored = group.stored("b/0")
    meant = stored[...] * stored.attrs.get("scale_factor", 1) + stored.attrs.get("add_offset", 0)
    np.testing.assert_allclose(meant, VALUES[1:3, ::-1] + 1, atol=0.3)
    os.rename(group / f"b.{suffix}", group / f"c.{suffix}")  # so that it is shown from the store
    if write is WRITERS["pynrrd-bzip2"][1]:  # which ITK cannot read
        by_pynrrd(source, tmp_path / "b.nrrd")
    for name in (f"c.{suffix}", f"c/data.{suffix}"):
        assert_same_image(sitk.ReadImage(group / name), sitk.ReadImage(tmp_path / f"b.{suffix}"))


def assert_same_image(image, other):
    np.testing.assert_array_equal(sitk.GetArrayFromImage(image), sitk.GetArrayFromImage(other))
    for what in ("GetSpacing", "GetOrigin", "GetDirection"):
        np.testing.assert_allclose(getattr(image, what)(), getattr(other, what)(), 1e-5, 1e-6)


@pytest.mark.parametrize("suffix", ["nrrd", "nii", "mrc"])
@pytest.mark.parametrize(("axes", "shape"), [("czyx", (3, 3, 3, 3)), ("yxc", (3, 3, 3))])
def test_itk_moves_the_channels(group, suffix, axes, shape):
    values = noise(shape, dtype="uint8")
    group.add("b", values, axes), group.add("c", 0 * values, axes)
    sitk.WriteImage(sitk.ReadImage(group / f"b/data.{suffix}"), group / f"c/data.{suffix}")
    group.assert_holds("c", values)
    assert not group.stored("c").attrs


@pytest.mark.parametrize("name", ["data.mrc", "y_0-1/data.mrc", "x_2+0+1/data.nii"])
def test_what_itk_makes_up_is_no_calibration(group, name):
    units = ["3 ms", None, "2 um", "1 um"]
    group.add("b", values := noise((2, 3, 3, 3)), "tzyx", dimension_units=units)
    image = sitk.ReadImage(path := group / f"b/{name}")
    changed = sitk.GetImageFromArray(sitk.GetArrayFromImage(image) + 1, isVector=False)
    changed.CopyInformation(image)
    sitk.WriteImage(changed, path)
    values[:, :, : 1 if name.startswith("y") else None] += 1
    group.assert_holds("b", values)
    assert dict(group.stored("b").attrs) == {"dimension_units": units}


def save_scan(group, name="scan.nii.gz"):
    nibabel.save(nibabel.Nifti1Image(VALUES.T, MIRRORED), group / name)


def test_a_reoriented_scan_goes_back_to_its_places(group):
    save_scan(group)
    before = group.info("scan")
    image = nibabel.as_closest_canonical(nibabel.load(path := group / "scan/y_1-4/data.nii"))
    nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj) + 1, image.affine), path)
    turned = sitk.DICOMOrient(sitk.ReadImage(path := group / "scan/y_1-4/data.nrrd"), "ASR")
    sitk.WriteImage(turned + 1, path)
    expected = VALUES.copy()
    expected[:, 1:4] += 2
    group.assert_holds("scan/0", expected)
    assert group.info("scan") == before


@pytest.mark.parametrize("affine", [np.eye(4), MIRRORED * [-1, 1, 1, 1]])
def test_another_orientation_is_refused(group, affine):
    save_scan(group)
    with pytest.raises(OSError, match="Errno"):
        nibabel.save(nibabel.Nifti1Image(VALUES.T + 1, affine), group / "scan/data.nii")
    assert "point other ways" in group.refusal("scan")
    group.assert_holds("scan/0", VALUES)


@pytest.mark.parametrize("suffix", ["nrrd", "nii", "mrc"])
def test_a_placeholder_changes_no_calibration(group, suffix):
    sitk.WriteImage(sitk.GetImageFromArray(VALUES + 1), group / f"a/flip_x/data.{suffix}")
    group.assert_holds("a", VALUES[..., ::-1] + 1)
    assert group.info("a")["scale"] == [2, 0.5, 0.25]


@pytest.mark.parametrize("suffix", ["nrrd", "nii", "mrc"])
def test_a_new_spacing_is_stored(group, suffix):
    image = sitk.ReadImage(path := group / f"a/data.{suffix}")
    image.SetSpacing(np.multiply(image.GetSpacing(), (2, 2, 3)))
    sitk.WriteImage(image, path)
    assert group.stored("a").attrs["dimension_units"] == ["6.0 um", "1.0 um", "0.5 um"]


@pytest.mark.parametrize(
    ("suffix", "fault"),
    [("nrrd", "value"), ("nii", "shape"), ("nii.gz", "value"), ("mrc", "shape")],
)
def test_a_misfit_is_refused_with_its_reason(group, suffix, fault):
    image = sitk.ReadImage(path := group / f"a/data.{suffix}")
    image = image[1:] if fault == "shape" else sitk.Cast(image, sitk.sitkFloat32) + 0.5
    with contextlib.suppress(RuntimeError):  # ITK does not heed every error
        sitk.WriteImage(image, path)
    assert fault in group.refusal("a")
    group.assert_holds("a", VALUES)


def test_scaled_fractions_are_not_rounded_away(group):
    image = nibabel.load(path := group / "a/data.nii")
    with pytest.raises(OSError, match="Errno"):
        nibabel.save(nibabel.Nifti1Image(image.get_fdata() / 2, image.affine, image.header), path)
    assert "does not fit uint16" in group.refusal("a")


@pytest.mark.parametrize("write", [by_itk, by_nibabel])
def test_a_packed_array_is_packed_again(group, write):
    group.add("b", VALUES, "zyx", scale_factor=0.25, add_offset=-100)
    write(path := group / "b/data.nii", path)
    group.assert_holds("b", VALUES + 4)


@pytest.mark.parametrize("name", ["a/data.nii", "a/data.mrc", "b.nrrd", "b.nii.gz", "b.mrc"])
def test_an_incomplete_file_never_commits(group, tmp_path, name):
    sitk.WriteImage(sitk.GetImageFromArray(VALUES + 1), whole := tmp_path / os.path.basename(name))
    with pytest.raises(OSError, match="Errno") as raised:
        (group / name).write_bytes(whole.read_bytes()[:-3])
    assert raised.value.errno != errno.ENOENT
    assert "incomplete" in group.refusal(os.path.dirname(name))
    group.assert_holds("a", VALUES)
    assert not (group.disk / "b").exists()


def test_a_save_is_merged_and_can_be_undone(group):
    image = nibabel.load(path := group / "a/data.nii")
    values, expected = image.get_fdata(), VALUES.copy()
    group.stored("a")[0, 0, 0] = expected[0, 0, 0] = 7
    values[5, 4, 3] = 9
    nibabel.save(nibabel.Nifti1Image(values, image.affine, image.header), path)
    merged = expected.copy()
    merged[3, 4, 5] = 9
    group.assert_holds("a", merged)
    fsmount("undo", group.mount.path)
    group.assert_holds("a", expected)


def test_the_rest_of_a_header_is_kept(group, tmp_path):
    image = nibabel.Nifti1Image(VALUES.T, MIRRORED)
    image.header["descrip"] = "TE=30"
    image.header.extensions.append(Nifti1Extension(6, b"comment!"))
    nibabel.save(image, tmp_path / "b.nii")
    shutil.copyfile(tmp_path / "b.nii", group / "b.nii")
    assert (group / "b.nii").read_bytes() == (tmp_path / "b.nii").read_bytes()
    volume = sitk.ReadImage(group / "b/data.nrrd")
    volume.SetSpacing((1, 1.5, 4))
    volume.SetMetaData("Segment0_Name", "liver")
    sitk.WriteImage(volume, group / "b/data.nrrd")
    assert group.stored("b/0").attrs["nrrd_header"] == {"Segment0_Name": "liver"}
    again = nibabel.load(group / "b.nii")
    assert (again.header["descrip"], again.header.extensions) == (b"TE=30", image.header.extensions)
    np.testing.assert_allclose(again.affine, MIRRORED * [2, 2, 2, 1], atol=1e-3)


@pytest.mark.parametrize("suffix", ["nrrd", "mrc"])
def test_a_kept_header_follows_the_calibration(group, suffix):
    if suffix == "nrrd":
        nrrd.write(
            str(group / "b.nrrd"),
            VALUES.T,
            {"spacings": [1, 2, 3], "who": "mine", "encoding": "raw"},
        )
    else:
        with mrcfile.new(group / "b.mrc", VALUES) as file:
            file.add_label("mine")
    shutil.copyfile(group / "a/data.tif", group / "b/data.tif")
    assert b"mine" in (group / f"b.{suffix}").read_bytes()
    assert_same_image(*(sitk.ReadImage(group / f"{name}.{suffix}") for name in ("b", "a/data")))


def test_mrcfile_updates_a_file(group):
    with mrcfile.open(group / "a/data.mrc", "r+") as file:
        file.set_data(file.data + 1)
    group.assert_holds("a", VALUES + 1)
    mrcfile.write(group / "b.mrc", VALUES)
    with mrcfile.open(group / "b.mrc", "r+") as file:
        file.voxel_size = 1.5
    assert group.info("b")["scale"] == [1.5] * 3


def test_labels_lie_over_their_scan(group):
    save_scan(group)
    image = nibabel.as_closest_canonical(nibabel.load(group / "scan/data.nii"))
    mask = (image.get_fdata() > 15000) * 3.0
    for name in ("labels/all.nii.gz", "labels/again.nii"):
        nibabel.save(nibabel.Nifti1Image(mask, image.affine, image.header), group / f"scan/{name}")
    for name in ("all", "again"):
        group.assert_holds(f"scan/labels/{name}/0", (VALUES > 15000) * 3)
    shown = nibabel.load(group / "scan/labels/all/data.nii")
    np.testing.assert_allclose(shown.affine, MIRRORED, atol=1e-4)
    np.testing.assert_allclose(nibabel.load(group / "scan/labels/again.nii").get_fdata(), mask)
    part = sitk.ReadImage(group / "scan/z_1-3/data.nrrd") > 15000
    sitk.WriteImage(part, group / "scan/z_1-3/labels/part.nrrd", True)
    np.testing.assert_array_equal(group.stored("scan/labels/part/0")[1:3], VALUES[1:3] > 15000)


def test_files_that_are_no_arrays_or_were_stored_earlier_stay_files(group):
    (group / "notes.nii").write_text("no scan")
    assert (group.disk / "notes.nii").read_text() == "no scan"
    (shelf := group.disk / "a/.fsmount-files-v1").mkdir()
    for folder, place, name in [(shelf, "a", "data.nii.gz"), (group.disk, ".", "old.nii.gz")]:
        (folder / name).write_bytes(b"earlier")
        assert (group / f"{place}/{name}").read_bytes() == b"earlier"
    save_scan(group, "old.nii.gz")
    assert len(gzip.decompress((group.disk / "old.nii.gz").read_bytes())) == 352 + VALUES.nbytes


def test_a_long_nii_gz_has_several_members(group):
    group.add("b", noise((3, 200, 300)), "zyx")
    plain = gzip.decompress((group / "b/data.nii.gz").read_bytes())
    assert plain == (group / "b/data.nii").read_bytes()
    assert_same_image(*(sitk.ReadImage(group / f"b/data.{end}") for end in ("nii", "nii.gz")))
