"""After a save, a file says what its array says, and steps of a script can follow at once."""

import contextlib
import multiprocessing
import subprocess
import sys

import mrcfile
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile

from tests.support.mounts import fsmount
from tests.support.saved_volumes import UNITS, VALUES, Group, serve


@pytest.fixture(scope="module")
def served(module_mount, tmp_path_factory):
    return serve(module_mount, tmp_path_factory)


@pytest.fixture
def group(served, tmp_path):
    return Group(served, tmp_path.name)


def assert_calibration_stays(group):
    assert dict(group.stored("a").attrs) == {"dimension_units": UNITS}


def without_unit(source, target):
    image = nibabel.load(source)
    nibabel.save(nibabel.Nifti1Image(np.asarray(image.dataobj) + 1, image.affine), target)


@pytest.mark.parametrize("suffix", ["nii", "nii.gz"])
def test_itk_after_nibabel_keeps_microns(group, suffix):
    without_unit(path := group / f"a/data.{suffix}", path)
    assert nibabel.load(path).header.get_xyzt_units()[0] == "micron"
    sitk.WriteImage(sitk.ReadImage(path) + 1, path)
    group.assert_holds("a", VALUES + 2)
    assert_calibration_stays(group)


def test_microns_that_itk_calls_millimetres_are_refused(group, tmp_path):
    without_unit(path := group / "a/data.nii", tmp_path / "a.nii")
    with contextlib.suppress(RuntimeError):
        sitk.WriteImage(sitk.ReadImage(tmp_path / "a.nii"), path)
    assert "in millimetres" in group.refusal("a")
    assert_calibration_stays(group)


def test_the_log_names_a_new_calibration(group):
    image = sitk.ReadImage(path := group / "a/data.nrrd") + 1
    image.SetSpacing((1, 2, 3))
    sitk.WriteImage(image, path)
    assert f"; recalibrated {group.name}/a" in fsmount("log", group.mount.path).stdout


def test_a_save_without_geometry_hides_no_calibration(group):
    mrcfile.write(path := group / "a/data.mrc", VALUES + 1, overwrite=True)
    with mrcfile.open(path, "r+") as file:
        assert file.voxel_size.tolist() == (2500, 5000, 20000)
        file.set_data(file.data + 1)
    group.assert_holds("a", VALUES + 2)
    for encoding in ("raw", "gzip"):
        nrrd.write(path := str(group / "a/data.nrrd"), VALUES.T, {"encoding": encoding})
        assert nrrd.read_header(path)["space directions"].diagonal().tolist() == [0.25, 0.5, 2]
    nibabel.save(nibabel.Nifti1Image(VALUES.T + 1, np.eye(4)), path := group / "a/data.nii")
    assert nibabel.load(path).header.get_zooms() == (0.25, 0.5, 2)


def test_a_rescaled_save_reads_back_as_it_is_stored(group):
    image = nibabel.load(path := group / "a/data.nii")
    nibabel.save(nibabel.Nifti1Image(image.get_fdata() + 1, image.affine, image.header), path)
    np.testing.assert_array_equal(values := nibabel.load(path).get_fdata(), VALUES.T + 1)
    nibabel.save(nibabel.Nifti1Image(values + 1, image.affine), path)
    group.assert_holds("a", VALUES + 2)


@pytest.mark.parametrize("view", ["y_1-4", "flip_y/y_1-4"])
@pytest.mark.parametrize("source", ["nii", "nrrd", "mrc"])
def test_itk_reads_one_format_and_saves_over_another(group, view, source):
    expected = VALUES.copy()
    for target in sorted({"nii", "nrrd", "mrc"} - {source}):
        sitk.ReadImage(path := group / f"a/{view}/data.{target}")
        sitk.WriteImage(sitk.ReadImage(group / f"a/{view}/data.{source}") + 1, path)
        expected[:, 1:4] += 1
        group.assert_holds("a", expected)
        assert_calibration_stays(group)


@pytest.mark.parametrize("units", [UNITS, ["3 mm", "2 mm", "1 mm"], None])
@pytest.mark.parametrize(("source", "target"), [("nii", "nrrd"), ("nrrd", "nii")])
def test_a_turned_image_crosses_formats(group, units, source, target):
    attributes = {"dimension_units": units} if units else {}
    group.add("b", VALUES, "zyx", **attributes)
    image = sitk.ReadImage(group / f"b/y_1-4/data.{source}") + 1
    sitk.WriteImage(sitk.DICOMOrient(image, "ASR"), group / f"b/y_1-4/data.{target}")
    expected = VALUES.copy()
    expected[:, 1:4] += 1
    group.assert_holds("b", expected)
    assert dict(group.stored("b").attrs) == attributes


def test_a_centred_image_is_not_mirrored(group):
    affine = nibabel.affines.from_matvec(np.diag([0.25, 0.5, 2]), [-0.625, -1, 0])
    image = nibabel.Nifti1Image(VALUES.T, affine)
    image.header.set_xyzt_units("micron")
    nibabel.save(image, group / "b.nii")
    sitk.WriteImage(sitk.ReadImage(group / "b/data.nii") + 1, group / "b/data.nrrd")
    group.assert_holds("b/0", VALUES + 1)
    image.header.set_xyzt_units("mm")
    with pytest.raises(OSError, match="Errno"):
        nibabel.save(image, group / "b/data.nii")
    group.assert_holds("b/0", VALUES + 1)


def test_labels_state_their_image_s_calibration(group):
    nibabel.save(nibabel.load(group / "a/data.nii"), group / "b.nii")
    mask = (VALUES > 15000).astype("u1")
    nibabel.save(nibabel.Nifti1Image(mask.T, np.eye(4)), group / "b/labels/m.nii")
    shown = nibabel.load(group / "b/labels/m.nii")
    assert (shown.header.get_zooms(), shown.header.get_xyzt_units()[0]) == (
        (0.25, 0.5, 2),
        "micron",
    )
    np.testing.assert_array_equal(shown.dataobj, mask.T)
    wrong = {"resolution": (9, 9), "metadata": {"unit": "um", "axes": "ZYX"}}
    tifffile.imwrite(group / "b/labels/n.tif", mask, imagej=True, **wrong)
    with tifffile.TiffFile(group / "b/labels/n.tif") as file:
        assert file.pages.first.resolution == (4, 2)
        np.testing.assert_array_equal(file.asarray(), mask)


def as_another_process_reads(path, tmp_path):
    """One that is no descendant of ours by the time that it reads."""
    command = ["setsid", "--fork", "sh", "-c", 'read _; cp "$0" "$1"', path, tmp_path / "copy.tif"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as starter:
        starter.wait(30)
        starter.communicate(b"\n", 30)
    return tifffile.TiffFile(tmp_path / "copy.tif")


@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_without_calibration_is_its_writer_s_alone(group, tmp_path, compression):
    path = group / "a/data.tif"
    tifffile.imwrite(path, VALUES + 1, photometric="minisblack", compression=compression)
    with as_another_process_reads(path, tmp_path) as file:
        assert (file.pages.first.resolution, file.imagej_metadata["spacing"]) == ((4, 2), 2)
        np.testing.assert_array_equal(file.asarray(), VALUES + 1)
    with tifffile.TiffFile(path) as file:
        assert file.is_shaped


def test_a_tiff_with_the_calibration_stays_for_all(group, tmp_path):
    metadata = {"unit": "um", "spacing": 2, "axes": "ZYX", "mine": 7}
    path = group / "a/data.tif"
    tifffile.imwrite(path, VALUES + 1, imagej=True, resolution=(4, 2), metadata=metadata)
    with as_another_process_reads(path, tmp_path) as file:
        assert file.imagej_metadata["mine"] == 7


def test_a_tiff_that_changes_part_of_the_calibration(group, tmp_path):
    path, metadata = group / "a/data.tif", {"axes": "ZYX", "PhysicalSizeX": 0.125}
    tifffile.imwrite(path, VALUES + 1, ome=True, metadata=metadata)
    np.testing.assert_array_equal(tifffile.imread(path), VALUES + 1)
    with as_another_process_reads(path, tmp_path) as file:
        assert file.pages.first.resolution == (8, 2)
        assert file.imagej_metadata["spacing"] == 2


def _read_at(path, offset):
    sys.exit(int(not np.array_equal(np.fromfile(path, "u2", VALUES.size, "", offset), VALUES.flat)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_workers_can_use_the_offsets_of_a_saved_tiff(group):
    path = group / "a/data.tif"
    offset, _ = tifffile.imwrite(path, VALUES, photometric="minisblack", returnoffset=True)
    reader = multiprocessing.get_context("fork").Process(target=_read_at, args=(path, offset))
    reader.start(), reader.join(30)
    assert reader.exitcode == 0
    command = ["dd", f"if={path}", "iflag=skip_bytes", f"skip={offset}"]
    assert subprocess.check_output(command, timeout=30).startswith(VALUES.tobytes())
    command = ["dd", f"of={path}", "conv=notrunc", "oflag=seek_bytes", f"seek={offset}"]
    subprocess.run(command, input=(VALUES + 1).tobytes(), check=True, timeout=30)
    group.assert_holds("a", VALUES + 1)
