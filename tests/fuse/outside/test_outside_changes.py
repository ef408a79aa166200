"""Another program changes an array long before `ttl` has passed. Nobody gets a blend."""

import contextlib
import errno
import io
import itertools
import subprocess
import sys
import time

import numpy as np
import pytest
import zarr

import fsmount
from tests.support.servers import s3
from tests.support.unmounted import noise

SHAPE, CHUNKS = (16, 128, 256), (1, 64, 128)
OLD, NEW = noise(SHAPE, "f4"), noise(SHAPE, "f4", seed=1)
NAMES = (f"a{number}" for number in itertools.count())


def replace(group, name, values, chunks=CHUNKS, **settings):
    group.create_array(name, data=values, chunks=chunks, overwrite=True, **settings)
    return values


def rewrite(group, name, values):
    group[name][...] = values
    return values


def resize(group, name, shape):
    group[name].resize(shape)
    return group[name][...]


CHANGES = {
    "rechunk": lambda g, n: replace(g, n, NEW, (1, 128, 64)),
    "larger chunks": lambda g, n: replace(g, n, NEW, (4, 128, 256)),
    "shard": lambda g, n: replace(g, n, NEW, shards=(4, 128, 256)),
    "retype": lambda g, n: replace(g, n, NEW.astype("i4")),
    "shrink": lambda g, n: resize(g, n, (8, 128, 256)),
    "replace with a larger one": lambda g, n: replace(g, n, np.concatenate([NEW, NEW])),
    "replace": lambda g, n: replace(g, n, NEW),
    "rewrite": lambda g, n: rewrite(g, n, NEW),
    "blank": lambda g, n: rewrite(g, n, np.zeros_like(OLD)),
}
KEEP_THE_LAYOUT = ("replace", "replace with a larger one", "rewrite", "blank")

# In another process, as a failed page is SIGBUS.
MAPPER = """
import sys, numpy as np
mapped = np.load(sys.argv[1], mmap_mode="r")
print(mapped[0, 0, 0], flush=True)
input()
np.save(sys.argv[2], np.array(mapped))
"""


class Place:
    def __init__(self, store, url, options, new_mount):
        self.group, self.url, self.options = zarr.create_group(store), url, options
        self._new_mount, self._mounts = new_mount, {}
        # Mounts list the group once, so every test's array is there from the start.
        self._spare = [next(NAMES) for _ in range(5 * len(CHANGES) + 5)]
        for name in self._spare:
            self.group.create_group(name)

    def new_array(self, **settings):
        replace(self.group, name := self._spare.pop(), OLD, **settings)
        return name

    def mounted(self, *options):
        if options not in self._mounts:
            given = [f"{name}={value}" for name, value in self.options.items()]
            self._mounts[options] = self._new_mount(self.url, "ttl=3600", *given, *options)
        return self._mounts[options]


@pytest.fixture(scope="module", params=["disk", "minio"])
def place(request, module_mount, tmp_path_factory):
    if request.param == "disk":
        folder = tmp_path_factory.mktemp("changed")
        return Place(folder, folder, {}, module_mount)
    bucket = s3.Bucket(endpoint := request.getfixturevalue("s3_endpoint"))
    options = {"endpoint": endpoint, "region": s3.REGION}
    return Place(bucket.zarr_store(), bucket.url, options, module_mount)


def is_same(found, expected):
    return found.dtype == expected.dtype and np.array_equal(found, expected)


def load(path):
    """None if a read fails. NumPy would call that a short file."""
    try:
        content = path.read_bytes()
    except OSError as error:
        assert error.errno == errno.EIO  # noqa: PT017
        return None
    return np.load(io.BytesIO(content))


def look(folder, planes):
    subprocess.run(["ls", "-l", folder], check=True, timeout=60, capture_output=True)
    with (folder / "data.npy").open("rb", buffering=0) as file:
        file.read(planes * OLD[0].nbytes)


@pytest.mark.parametrize("planes", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_fresh_open_is_whole_or_fails_and_the_next_is_new(place, change, planes):
    folder = place.mounted() / (name := place.new_array())
    look(folder, planes)
    new = CHANGES[change](place.group, name)
    first = load(folder / "data.npy")
    assert first is None or is_same(first, new) or is_same(first, OLD)
    if first is None:
        assert place.options, "a look at a local disk costs nothing, so no read need fail"
        assert is_same(load(folder / "data.npy"), new)


@pytest.mark.parametrize("change", CHANGES)
def test_a_writable_mount_checks_at_every_open(place, change):
    folder = place.mounted("writable") / (name := place.new_array())
    look(folder, len(OLD))
    new = CHANGES[change](place.group, name)
    assert is_same(load(folder / "data.npy"), new)


@pytest.mark.parametrize("change", [name for name in CHANGES if name not in KEEP_THE_LAYOUT])
def test_a_file_that_was_mapped_before_never_shows_the_new_chunks(place, change, tmp_path):
    file = place.mounted() / (name := place.new_array()) / "data.npy"
    command = [sys.executable, "-c", MAPPER, file, tmp_path / "seen.npy"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as mapper:
        assert float(mapper.stdout.readline()) == OLD[0, 0, 0]
        CHANGES[change](place.group, name)
        mapper.communicate(b"\n", timeout=120)
    assert mapper.returncode == -7 or is_same(np.load(tmp_path / "seen.npy"), OLD)


@pytest.mark.parametrize("change", CHANGES)
def test_an_open_python_array(place, change):
    array = fsmount.open(place.url, name := place.new_array(), ttl=3600, **place.options)
    assert is_same(array[:2, 5:, :100].read(), OLD[:2, 5:, :100])
    new = CHANGES[change](place.group, name)
    expected = (
        contextlib.nullcontext()
        if change in KEEP_THE_LAYOUT
        else pytest.raises(fsmount.Error, match="resized or replaced")
    )
    with expected:
        assert is_same(array[:, 5:, :100].read(), new[: len(OLD), 5:, :100])


def test_an_open_array_outlives_growth_and_new_labels(place):
    array = fsmount.open(place.url, name := place.new_array(), **place.options)
    place.group[name].append(NEW)
    place.group[name].attrs["note"] = "twice as long"
    assert is_same(array.read(), OLD)


def test_a_new_scale_factor_is_a_new_array(place):
    name = place.new_array(attributes={"scale_factor": 2})
    array = fsmount.open(place.url, f"{name}/unpack", **place.options)
    replace(place.group, name, OLD * 2, attributes={"scale_factor": 1})
    with pytest.raises(fsmount.Error, match="replaced"):
        array.read()


def test_a_change_to_what_was_not_cached_fails_no_read(place):
    folder = place.mounted() / (name := place.new_array())
    look(folder, 1)
    expected = OLD.copy()
    place.group[name][-1] = expected[-1] = 7
    assert is_same(load(folder / "data.npy"), expected)


def test_what_a_file_held_open_has_blended_is_not_given_to_the_next(place):
    file = place.mounted() / (name := place.new_array()) / "data.raw"
    with file.open("rb", buffering=0) as held:
        held.read(OLD[0].nbytes)
        rewrite(place.group, name, NEW)
        held.read()
        assert file.read_bytes() == NEW.tobytes()


@pytest.mark.parametrize("change", ["rewrite", "rechunk"])
def test_the_disk_cache_blends_nothing_across_mounts(change, bucket, mount, tmp_path):
    group = zarr.create_group(bucket.zarr_store())
    replace(group, "a", OLD)
    options = f"endpoint={bucket.endpoint},region={s3.REGION},cache_dir={tmp_path},ttl=never"
    with mount(bucket.url, options) as first:
        look(first / "a", 1)
    CHANGES[change](group, "a")
    with mount(bucket.url, options) as second:
        found = load(second / "a/data.npy")
        assert found is None or is_same(found, NEW)
    assert is_same(load(mount(bucket.url, options) / "a/data.npy"), NEW)


@pytest.mark.parametrize("validators", [set(), {"ETag"}], ids=["neither", "ETag"])
def test_a_server_that_gives_no_times_gives_no_blend(tmp_path, web, mount, validators):
    web.validators, group = validators, zarr.create_group(tmp_path)
    replace(group, "a", OLD, compressors=None)  # so that not even a size changes
    array, folder = fsmount.open(f"{web.url}/a"), mount(f"{web.url}/a", "ttl=3600") / "."
    np.testing.assert_array_equal(array[:2], OLD[:2])
    np.testing.assert_array_equal(array[:3], OLD[:3])
    assert is_same(load(folder / "z_0-2/data.npy"), OLD[:2])
    assert is_same(load(folder / "z_0-3/data.npy"), OLD[:3])
    rewrite(group, "a", NEW)
    np.testing.assert_array_equal(array, NEW)
    first = load(folder / "data.npy")
    assert is_same(load(folder / "data.npy") if first is None else first, NEW)


def test_chunks_restored_with_their_old_times_are_a_cue_too(tmp_path):
    group = zarr.create_group(tmp_path)
    replace(group, "old", OLD)
    replace(group, "a", NEW)
    time.sleep(0.1)  # what is read within a clock tick of its writing is checked anyway
    array = fsmount.open(tmp_path / "a", ttl=3600)
    np.testing.assert_array_equal(array[:8, :9], NEW[:8, :9])
    for plane in ("3", "12"):
        command = ["cp", "-a", f"old/c/{plane}", "a/c/"]
        subprocess.run(command, check=True, cwd=tmp_path)
    np.testing.assert_array_equal(array[:, :9], group["a"][:, :9])
