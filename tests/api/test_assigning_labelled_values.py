"""Every way to write a labelled value gives xarray the same physical values back, or is refused."""

import numpy as np
import pytest
import xarray
import zarr
from xarray.testing import assert_allclose

import fsmount
from tests.support.labelled import COARSELY_PACKED, PACKED, reread, stored, weather

NEW = weather(seed=1).t


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    """`NEW`, packed, counted, ordered and laid out in other ways."""
    path = tmp_path_factory.mktemp("assigning") / "other.zarr"
    turned = NEW.isel(lat=[1, 0], lon=[1, 2, 0]).transpose("lon", "time", "lat").to_dataset()
    stored(path, turned, 2, t=COARSELY_PACKED, time={"units": "hours since 1900-01-01"})
    return path


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.zarr"


@pytest.fixture
def target(path):
    return stored(path, weather(), t=PACKED)["t"]


VALUES = {
    "array": lambda other: fsmount.open(other, "t"),
    "opened by its own path": lambda other: fsmount.open(other / "t")[::-1].view("unpack"),
    "unpacked view": lambda other: fsmount.open(other, "t/unpack"),
    "to_xarray": lambda other: fsmount.open(other, "t").to_xarray(),
    "decoded": lambda other: reread(other).t,
    "undecoded": lambda other: reread(other, decode_cf=False).set_coords("height").t,
    "no attributes": lambda other: reread(other).t.drop_attrs() + 0,
    "variable": lambda other: NEW.variable.transpose(),
    "masked": lambda other: np.ma.masked_invalid(NEW.values),
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_is_aligned_and_packed(target, path, other, kind):
    target[...] = VALUES[kind](other)
    assert_allclose(reread(path).t, NEW)


def test_the_other_ways_to_write_do_the_same(target, path, other):
    source = fsmount.open(other, "t")
    target[0].write_async(source[{"time": 0}]).result()
    with fsmount.transaction():
        target[1] = reread(other).t.isel(time=1).to_pandas()
    fsmount.open(path / "t", writable=True)[2, ::-1] = reread(other).t.isel(time=2)
    assert_allclose(reread(path).t, NEW)
    target[:, 1, 1] = (NEW[:, 0, 0].to_series() + 1)[::-1]
    np.testing.assert_allclose(reread(path).t[:, 1, 1], NEW[:, 0, 0] + 1)


def test_packed_numbers_are_unpacked_for_floats(path, other):
    target = stored(path, weather(), t={"_FillValue": -9999.0})["t"]
    target[...] = fsmount.open(other, "t")
    assert_allclose(reread(path).t, NEW)
    assert target[0, 0, 0] == -9999
    target[...] = np.transpose(raw := zarr.open_array(other / "t"), (1, 2, 0))
    assert target[1, 0, 0] == raw[0, 1, 0]


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda t: NEW.shift(time=1).assign_coords(time=NEW.time + np.timedelta64(1, "D")),
         "time differs: 2020-01-31 stands in the place of 2020-01-30"),
        (lambda t: NEW + 1000, "does not fit the packed int16, which holds -47.68 to 607.67"),
        (lambda t: NEW * 0 - 47.68, "would be read as missing"),
        (lambda t: NEW.assign_attrs(units="degC"), "one is in 'K', and the other in 'degC'"),
        (lambda t: fsmount.map_chunks(np.negative, t), "nothing says whether"),
        (lambda t: t[:, ::-1], "nothing would change"),
        (lambda t: [NEW[0], NEW[1], NEW[2]], "a list of labelled arrays"),
    ],
)  # fmt: skip
def test_what_cannot_be_right_is_refused(target, path, value, cause):
    with pytest.raises(fsmount.UsageError, match=cause):
        target[...] = value(target)
    assert_allclose(reread(path).t, weather().t)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_dates_are_counted_and_place_the_rest_of_their_transaction(path, calendar):
    group = stored(path, weather(calendar=calendar), time={"units": "days since 2000-01-01"})
    later = weather("2021-05-01", calendar=calendar, seed=2)
    with fsmount.transaction():
        group["time"][...] = later.time
        group["time_bnds"][...] = later.time_bnds
        group["t"][1:] = later.t[:0:-1]
    xarray.testing.assert_equal(reread(path).isel(time=[1, 2]), later.isel(time=[1, 2]))
    with pytest.raises(fsmount.UsageError, match="2021-05-01T06:00:00 does not fit int64"):
        group["time"][0] = weather("2021-05-01T06:00:00", calendar=calendar).time[0]


def test_codes_outside_a_valid_range_arrive_as_missing(tmp_path):
    attributes = {"scale_factor": 0.1, "valid_range": [0, 100]}
    codes = xarray.Dataset({"v": ("x", np.array([0, 100, 254], "u1"), attributes)})
    source = stored(tmp_path / "a", codes)["v"]
    target = stored(tmp_path / "b", xarray.Dataset({"v": ("x", np.zeros(3))}))["v"]
    for value in (source, reread(tmp_path / "a").v, zarr.open_array(tmp_path / "a/v")):
        target[...] = 5
        target[...] = value
        np.testing.assert_allclose(target, [0, 10, np.nan])
    source[...] = target[::-1]
    assert source.read().tolist() == [255, 100, 0]


def test_a_calibrated_image_takes_its_own_coordinates_in_any_order(tmp_path):
    image = fsmount.create(tmp_path / "a.ome.zarr", (4, 2), "u1", units=["2 um", "2 um"])
    image[...] = values = np.arange(8).reshape(4, 2)
    image[...] = image.to_xarray().load()[::-1] + 1
    np.testing.assert_array_equal(image, values + 1)
    image[:2] = image[2:]
    with pytest.raises(fsmount.UsageError, match="y differs"):
        image[:2] = image.to_xarray()[:1:-1]
