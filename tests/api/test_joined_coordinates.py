"""What concat, stack and overlay make of coordinates and packing, against xarray."""

import io
import json

import numpy as np
import pytest
import xarray
from xarray.testing import assert_allclose, assert_equal

import fsmount
from tests.support.labelled import COARSELY_PACKED, PACKED, reread, stored, weather
from tests.support.needs import IS_LONG

GLOBE = np.arange(0, 360, 2.5)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("joined")


@pytest.fixture(scope="module")
def globe(folder):
    return stored(folder / "globe.zarr", weather(lon=GLOBE))["t"], weather(lon=GLOBE).t


def test_longitudes_across_the_seam_are_joined(globe):
    ours, theirs = globe
    joined = fsmount.concat([ours[..., 140:], ours[..., :13]], "lon")
    assert_equal(joined.to_xarray(), xarray.concat([theirs[..., 140:], theirs[..., :13]], "lon"))
    assert_equal(joined.view("at_lon_5").to_xarray(), theirs.sel(lon=5))


@pytest.mark.parametrize(
    ("calendar", "first", "second"),
    [
        ("standard", {"units": "days since 2020-01-01"}, {"units": "hours since 1900-01-01 06:00"}),
        (
            "standard",
            {"units": "days since 1000-01-01", "calendar": "standard", "dtype": "f8"},
            {"units": "nanoseconds since 1970-01-01"},
        ),
        ("360_day", {"units": "days since 2000-02-30"}, {"units": "minutes since 2019-01-01"}),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_times_are_counted_anew_with_their_bounds(tmp_path, calendar, first, second):
    early, late = weather(calendar=calendar), weather("2020-02-03", seed=1, calendar=calendar)
    a = stored(tmp_path / "a", early, time=first)["t"]
    b = stored(tmp_path / "b", late.isel(lat=[1, 0]), time=second)["t"]
    expected = xarray.concat([reread(tmp_path / "a"), reread(tmp_path / "b").sortby("lat")], "time")
    found = fsmount.concat([a, b], "time").to_xarray(as_dataset=True)
    np.testing.assert_array_equal(found.t, expected.t)
    assert found.height.item() == 2
    for name in ("time", "time_bnds"):
        spelled = [
            d[name].dt.strftime("%Y-%m-%d %H:%M:%S").values
            for d in (found, xarray.concat([early, late], "time"))
        ]
        np.testing.assert_array_equal(*spelled)


def test_text_and_companions_are_joined(tmp_path):
    def stations(names, height):
        coordinates = {"station": names, "alt": ("station", np.arange(len(names))), "z": height}
        return xarray.DataArray(np.ones(len(names)), coordinates, "station", "v").to_dataset()

    parts = [stations(np.array(["Aa", "Bb"]), 2), stations(np.array(["Zürich"], object), 10)]
    ours = [stored(tmp_path / str(n), part)["v"] for n, part in enumerate(parts)]
    found = fsmount.concat(ours).to_xarray()
    assert found.station.values.tolist() == ["Aa", "Bb", "Zürich"]
    assert (found.alt.values.tolist(), found.z.values.tolist()) == ([0, 1, 0], [2, 2, 10])


def test_a_stack_restores_the_axis_that_an_index_took(globe):
    ours, theirs = globe
    found = fsmount.stack([ours[2], ours[0]], "time").to_xarray(as_dataset=True)
    assert_equal(found.t, theirs[[2, 0]])
    assert_equal(found.time_bnds, weather().time_bnds[[2, 0]])
    members = fsmount.stack([ours[2], ours[0]], "member").to_xarray()
    assert_equal(
        members,
        xarray.concat([theirs[2], theirs[0]], "member", coords="different", compat="equals"),
    )


def test_other_axes_are_put_in_order_and_writes_follow(tmp_path):
    early, late = weather(), weather("2020-02-02", seed=1)
    a = stored(tmp_path / "a", early)["t"]
    turned = late.assign_coords(lon=late.lon.copy(data=[0, 90, -180])).isel(
        lon=[2, 0, 1], lat=[1, 0]
    )
    b = stored(tmp_path / "b", turned, lat={"dtype": "f4"})["t"]
    joined = fsmount.concat([a, b], "time")
    assert_equal(joined.to_xarray(), xarray.concat([early.t, late.t], "time"))
    alone = fsmount.concat([fsmount.open(tmp_path / name / "t") for name in "ab"], "time")
    np.testing.assert_array_equal(alone, joined)
    joined[4, 0, 2] = 1
    assert reread(tmp_path / "b").t.sel(lat=10, lon=-180)[1] == 1


def test_an_overlay_joins_tiles_and_leaves_gaps_missing(tmp_path):
    whole = weather(lat=(10, 20, 30))
    t = stored(tmp_path / "a", whole, t=PACKED)["t"]
    found = fsmount.overlay([t[:, :2, :2], t[:, 1:, 1:]], [(0, 0, 0), (0, 1, 1)]).to_xarray()
    whole.t[:, 0, 2] = whole.t[:, 2, 0] = np.nan
    assert_allclose(found, whole.t)
    with pytest.raises(fsmount.UsageError, match="20 degrees_north stands in the place of 10"):
        fsmount.overlay([t[:, :2], t[:, 1:]])


def with_attributes(**attributes):
    return lambda dataset: dataset.assign(t=dataset.t.assign_attrs(attributes))


@pytest.mark.parametrize(
    ("change", "encoding", "cause"),
    [
        (lambda d: d.assign_coords(lat=d.lat + 1), PACKED, "lat of array 1 differs.*by_position"),
        (lambda d: d, COARSELY_PACKED, "unpack"),
        (with_attributes(valid_range=[-100, 100]), PACKED, "unpack"),
        (with_attributes(units="degC"), PACKED, "one is in 'K', and the other in 'degC'"),
        (lambda d: weather(calendar="noleap"), PACKED, "noleap calendar cannot be turned"),
    ],
)
def test_parts_that_mean_something_else_are_refused(tmp_path, change, encoding, cause):
    a = stored(tmp_path / "a", weather(), t=PACKED)["t"]
    b = stored(tmp_path / "b", change(weather()), t=encoding)["t"]
    with pytest.raises(fsmount.UsageError, match=cause):
        fsmount.concat([a, b], "time")


def test_by_position_drops_coordinates(globe):
    ours, theirs = globe
    found = fsmount.stack([ours[..., :2], ours[..., 5:7]], "patch", by_position=True).to_xarray()
    assert not found.coords
    np.testing.assert_array_equal(found, [theirs[..., :2], theirs[..., 5:7]])


def test_calibration_and_channel_names_are_joined(tmp_path):
    fsmount.create(
        tmp_path / "a.ome.zarr", (2, 4, 6), "u1", axes="cyx", units=[None, "2 um", "2 um"]
    )
    metadata = json.loads((tmp_path / "a.ome.zarr/zarr.json").read_text())
    metadata["attributes"]["ome"]["omero"] = {"channels": [{"label": "DAPI"}, {"label": "GFP"}]}
    (tmp_path / "a.ome.zarr/zarr.json").write_text(json.dumps(metadata))
    image = fsmount.open(tmp_path / "a.ome.zarr", ttl=0, writable=True)
    image[1] = 1
    finer = fsmount.create(
        tmp_path / "b.ome.zarr", (2, 4, 2), "u1", axes="cyx", units=[None, "2000 nm", "500 nm"]
    )

    def x_of(*parts):
        return fsmount.concat(parts, "x").to_xarray().x.values.tolist()

    assert x_of(image[..., :2], image[..., 2:4]) == [0, 2, 4, 6]
    assert x_of(image[..., 4:], image[..., :1]) == [8, 10, 0]
    assert x_of(image[..., 4:], finer) == [8, 10, 0, 0.5]
    assert "x" not in fsmount.concat([image, image], "x").to_xarray().coords
    assert fsmount.stack([image[1], image[0]], "c").to_xarray().c.values.tolist() == ["GFP", "DAPI"]
    assert fsmount.stack([image, image[::-1]], "t").to_xarray().sel(c="GFP").all()


MOUNT_FILE = """
datasets.g.source = "globe.zarr"
datasets.seam = { concat = ["g/t/lon_140-144", "g/t/lon_0-13/flip_lat"], axis = "lon" }
datasets.apart = { stack = ["g/t/lon_0-2", "g/t/lon_5-7"], axis = "patch" }
datasets.patches = { stack = ["g/t/lon_0-2", "g/t/lon_5-7"], axis = "patch", by_position = true }
"""


def test_a_mount_file_compares_coordinates_only_when_values_are_read(folder, globe, mount):
    (folder / "all.toml").write_text(MOUNT_FILE)
    (chunk := folder / "globe.zarr/lat/c/0").rename(aside := folder / "aside")
    chunk.write_bytes(b"no chunk")
    mounted = mount(folder / "all.toml")
    assert (mounted / "seam/data.npy").stat().st_size
    assert "corrupt" not in mounted.log()
    aside.rename(chunk)
    theirs = globe[1]
    expected = xarray.concat([theirs[..., 140:], theirs[..., :13]], "lon")
    with xarray.open_dataset(
        io.BytesIO((mounted / "seam/data.nc").read_bytes()), engine="scipy"
    ) as found:
        np.testing.assert_array_equal(found["data"], expected)
        np.testing.assert_array_equal(found.lon % 360, expected.lon)
    with pytest.raises(OSError, match="Input/output"):
        (mounted / "apart/data.raw").read_bytes()
    assert "12.5 degrees_east stands in the place of 0" in mounted.log()
    assert np.load(mounted / "patches/data.npy").shape == (2, 3, 2, 2)


@pytest.mark.parametrize("seed", range(100 if IS_LONG else 2))
def test_shuffled_pieces_join_and_are_written_as_in_xarray(tmp_path, seed):
    random = np.random.default_rng(seed)
    whole = weather(days=4, lat=(40, 30, 20, 10), lon=(0, 90, 180, 270), seed=seed)
    whole = whole.assign_coords(area=(("lat", "lon"), random.random((4, 4))))
    along, cut = str(random.choice(whole.t.dims)), int(random.integers(1, 4))
    shuffled = {name: random.permutation(4) for name in whole.t.dims if name != along}
    pieces = [whole.isel({along: slice(cut, None)}), whole.isel({along: slice(cut), **shuffled})]
    parts = []
    for number, (piece, packing) in enumerate(zip(pieces, (PACKED, COARSELY_PACKED), strict=True)):
        tick, year = random.choice(["days", "hours", "seconds"]), random.integers(1900, 2100)
        units = f"{tick} since {year}-01-01"
        time = {"units": units, "dtype": random.choice(["i8", "f8"])}
        group = stored(
            tmp_path / str(number), piece, 2 + number, t=packing, time=time, time_bnds=time
        )
        parts.append(group["t"])
    joined = fsmount.concat([part.view("unpack") for part in parts], along)
    assert_allclose(joined.to_xarray(), whole.t.roll({along: -cut}, roll_coords=True))
    target = stored(tmp_path / "target", whole.assign(t=whole.t * 0 + 250), t=PACKED)["t"]
    target[...] = joined
    assert_allclose(reread(tmp_path / "target").t, whole.t)
