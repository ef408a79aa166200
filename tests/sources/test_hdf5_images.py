"""Images in HDF5 files: calibration, Imaris and BigDataViewer, and what a crop costs."""

import json
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pytest

import fsmount

VALUES = np.random.default_rng(0).integers(0, 1 << 16, (3, 2, 9, 21, 30), np.uint16)


def axes_at(folder):
    info = json.loads((folder / "info.json").read_text())
    return dict(zip(info["axes"], zip(info["scale"], info["units"], strict=True), strict=True))


def as_imaris_writes(group, **texts):
    for name, text in texts.items():
        group.attrs[name] = np.frombuffer(str(text).encode("latin-1"), "S1")


def write_imaris(path):
    with h5py.File(path, "w") as file:
        as_imaris_writes(file, ImarisDataSet="ImarisDataSet", ImarisVersion="5.5.0")
        for level, values in enumerate([VALUES, VALUES[..., :20:2, ::2]]):
            for t, c in np.ndindex(3, 2):
                group = file.create_group(
                    f"DataSet/ResolutionLevel {level}/TimePoint {t}/Channel {c}"
                )
                z, y, x = values.shape[2:]
                as_imaris_writes(group, ImageSizeX=x, ImageSizeY=y, ImageSizeZ=z)
                data = group.create_dataset("Data", (16, 32, 32), "u2", chunks=(8, 16, 16))
                data[:z, :y, :x] = values[t, c]
        info = file.create_group("DataSetInfo")
        extents = {"ExtMin0": 10, "ExtMax0": 25, "ExtMin1": 0, "ExtMax1": "10.5"}
        as_imaris_writes(info.create_group("Image"), **extents, ExtMin2=-9, ExtMax2=9, Unit="um")
        stamps = {f"TimePoint{n + 1}": f"2020-01-01 10:0{n}:00.000" for n in range(3)}
        as_imaris_writes(info.create_group("TimeInfo"), **stamps)
        as_imaris_writes(info.create_group("Channel 0"), Name="DAPI", Color="0.000 0.000 1.000")
        as_imaris_writes(info.create_group("Channel 1"), Name="Grün", ColorRange="5.000 900.000")


XML = """<SpimData version="0.2"><SequenceDescription>
<ImageLoader format="bdv.hdf5"><hdf5 type="relative">bdv.h5</hdf5></ImageLoader>
<ViewSetups><ViewSetup><id>1</id><size>30 21 9</size>
<voxelSize><unit>µm</unit><size>0.5 0.25 2.0</size></voxelSize>
<attributes><channel>7</channel></attributes></ViewSetup>
<Attributes name="channel"><Channel><id>7</id><name>GFP</name></Channel></Attributes>
</ViewSetups></SequenceDescription></SpimData>"""


def write_bigdataviewer(folder):
    (folder / "bdv.xml").write_text(XML)
    with h5py.File(folder / "bdv.h5", "w") as file:
        for setup in range(2):
            file[f"s0{setup}/resolutions"] = [[1.0, 1, 1], [2, 2, 1]]
            file[f"s0{setup}/subdivisions"] = [[8, 8, 4]] * 2
            for t, level in np.ndindex(3, 2):
                values = VALUES[t, setup, :, :: level + 1, :: level + 1].view("i2")
                settings = {"chunks": (4, 8, 8), "scaleoffset": 0, "compression": "gzip"}
                file.create_dataset(f"t0000{t}/s0{setup}/{level}/cells", data=values, **settings)
        del file["t00000/s00"]


@pytest.fixture(scope="module")
def images(tmp_path_factory, module_mount):
    folder = tmp_path_factory.mktemp("images")
    write_imaris(folder / "a.ims")
    write_bigdataviewer(folder)
    with h5py.File(folder / "plain.h5", "w") as file:
        file.create_dataset("raw", data=VALUES[0, 0], chunks=(4, 8, 8), compression="gzip")
        file["labelled"], file["ilastik"] = VALUES[:, 0], VALUES[0].transpose(3, 2, 1, 0)
        for axis, name in zip(file["labelled"].dims, "tzyx", strict=True):
            axis.label = name
        file["ilastik"].attrs["axistags"] = json.dumps({"axes": [{"key": key} for key in "xyzc"]})
        for dataset in file.values():
            dataset.attrs["element_size_um"] = np.array([2, 0.25, 0.5], "f4")
    return module_mount(folder).path


@pytest.mark.parametrize(
    ("name", "axes"), [("raw", "zyx"), ("labelled", "tzyx"), ("ilastik", "xyzc")]
)
def test_attributes_give_axes_and_calibration(images, name, axes):
    found = axes_at(images / "plain.h5.views" / name)
    assert [*found] == [*axes]
    assert [found[axis] for axis in "zyx"] == [(2, "um"), (0.25, "um"), (0.5, "um")]


def test_imagej_opens_a_crop(images, imagej):
    facts = imagej.open(images / "plain.h5.views/raw/z_2-7/y_3-19/x_5-28/data.tif")
    np.testing.assert_array_equal(imagej.planes(), VALUES[0, 0, 2:7, 3:19, 5:28])
    assert [facts[f"pixel_{side}"] for side in ("width", "height", "depth")] == [0.5, 0.25, 2]


def test_imaris_is_a_pyramid_of_its_true_size(images):
    top = images / "a.ims.views"
    np.testing.assert_array_equal(np.load(top / "data.npy"), VALUES)
    np.testing.assert_array_equal(np.load(top / "1/c_Grün/data.npy"), VALUES[:, 1, :, :20:2, ::2])
    finest = axes_at(top)
    assert [finest[axis][0] for axis in "tzyx"] == [60, 2, 0.5, 0.5]
    assert [axes_at(top / "1")[axis][0] for axis in "zyx"] == [2, 1, 1]
    assert np.load(top / "DataSet/ResolutionLevel 0/TimePoint 0/Channel 0/Data/data.npy").size


def test_each_setup_of_bigdataviewer_is_a_pyramid(images):
    top = images / "bdv.h5.views"
    np.testing.assert_array_equal(np.load(top / "s01/data.npy"), VALUES[:, 1], strict=True)
    np.testing.assert_array_equal(np.load(top / "s00/1/t_2/data.npy"), VALUES[2, 0, :, ::2, ::2])
    assert [axes_at(top / "s01/1")[axis][0] for axis in "zyx"] == [2, 0.5, 1]
    assert "GFP" in (top / "s01/info.json").read_text()
    with pytest.raises(OSError, match="Input/output"):  # a view that was never taken
        (top / "s00/t_0/data.raw").read_bytes()


def test_bigdataviewer_alone_and_a_damaged_imaris_still_open(tmp_path):
    write_bigdataviewer(tmp_path)
    np.testing.assert_array_equal(fsmount.open(tmp_path / "bdv.h5", "s01"), VALUES[:, 1])
    write_imaris(tmp_path / "a.ims")
    with h5py.File(tmp_path / "a.ims", "r+") as file:
        del file["DataSet/ResolutionLevel 0/TimePoint 1"]
    assert sorted(fsmount.open(tmp_path / "a.ims")) == ["DataSet", "DataSetInfo"]


@pytest.mark.parametrize("version", ["earliest", "latest"])
def test_a_crop_of_2_gib_costs_its_chunks_and_a_few_requests(tmp_path, web, version):
    """Every chunk has its place in the file, and those that are not written are holes in it."""
    plan = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    plan.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    crop, values = np.s_[512:640, 256:384, 640:768], np.resize(VALUES, (128,) * 3)
    with h5py.File(tmp_path / "a.h5", "w", libver=version) as file:
        settings = {"chunks": (64,) * 3, "maxshape": (None, 1024, 1024), "fill_time": "never"}
        file.create_dataset("raw", (1024,) * 3, "u2", dcpl=plan, **settings)[crop] = values
    assert (tmp_path / "a.h5").stat().st_size > 2 << 30
    np.testing.assert_array_equal(fsmount.open(f"{web.url}/a.h5", "raw")[crop], values)
    sizes = [size for _, key, _, size in web.requests if key == "a.h5"]
    assert len(sizes) <= 8 + 8, web.requests
    assert values.nbytes <= sum(sizes) <= values.nbytes + (300 << 10)


def test_a_whole_dataset_gets_its_index_in_bulk(tmp_path, web):
    values, chunk = np.ones((80, 80, 16), "u1"), zlib.compress(bytes([1] * 16))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "a", values.shape, "u1", chunks=(1, 1, 16), compression="gzip"
        )
        for corner in np.ndindex(80, 80, 1):
            dataset.id.write_direct_chunk(corner, chunk)
    np.testing.assert_array_equal(fsmount.open(f"{web.url}/a.h5", "a"), values)
    assert len(web.requests) < (tmp_path / "a.h5").read_bytes().count(b"TREE")


def test_only_the_parser_loads_h5py(tmp_path):
    write_bigdataviewer(tmp_path)
    with h5py.File(tmp_path / "bdv.h5", "r+") as file:
        file["text"] = ["a"]
        file["record"] = np.zeros(2, [("a", h5py.enum_dtype({"x": 0})), ("b", "S2")])
    code = """if True:
        import sys, fsmount
        for name in ("s01", "text", "record"):
            fsmount.open(sys.argv[1], name).read()
        assert "h5py" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", code, tmp_path / "bdv.h5"], check=True, timeout=60)
