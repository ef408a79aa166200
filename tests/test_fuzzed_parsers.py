"""Our own parsers, given damaged and random input: the right answer or a named error, and no other.

An exception of any other type would reach a user as a traceback. Each parser also gets undamaged
input, so that refusing everything does not pass.
"""

import contextlib
import dataclasses
import io
import json
import pickle
import shutil
import struct

import numpy as np
import pyarrow.csv
import pytest
import tensorstore
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fsmount.config.mount_file import plan_mount
from fsmount.config.options import SPECS, Options, given_options
from fsmount.errors import NoSuchPathError, UsageError
from fsmount.paths.base import follow
from fsmount.store.conventions import petastorm
from fsmount.store.errors import CorruptDataError, MetadataError, ViewError
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables.declared import Declared
from tests.support import journals, tables, volumes
from tests.support.needs import IS_LONG
from tests.support.saving import create, noise
from tests.support.unmounted import Tree, create_array, new_engine

fuzzed = settings(max_examples=5000 if IS_LONG else 60)
VALUES = noise((4, 8, 8))
STORES = ("n5", "zarr", "labels", "image")
NUMBERS = ("0", "1", "2", "3", "7", "00", "-1", "0.5", "1e9", "nan", "inf", "٣", "²", "9" * 30)
EDGES = (0, 1, 16, 2**31, 2**32 - 1, 2**63, 2**64 - 1)


def texts_of(*words):
    word = st.sampled_from([*words, *NUMBERS, "9" * 5000]) | st.text(max_size=2)
    return st.lists(word, max_size=7).map("".join)


def names_of(operators, words):
    arguments = texts_of(*words, *"_-+x.", "to", "%", "%00", "%ff")
    return st.builds("{}_{}".format, st.sampled_from(operators), arguments)


@st.composite
def damaged(draw, data, where=slice(None)):
    """Bytes replaced, an extreme number written, or a piece cut out or repeated."""
    result, places = bytearray(data), st.sampled_from(range(len(data))[where])
    extremes = st.sampled_from(EDGES).map(lambda number: struct.pack("<Q", number))
    for _ in range(draw(st.integers(1, 3))):
        at, patch = draw(places), draw(st.binary(min_size=1, max_size=4) | extremes)
        result[at : at + len(patch)] = patch
    if draw(st.integers(0, 3)) == 0:
        result[draw(places) :] = result[draw(places) :] * draw(st.booleans())
    return bytes(result)


@st.composite
def altered(draw, document):
    """A JSON document with one value, at any depth, replaced or removed."""
    if isinstance(document, dict | list) and document and draw(st.integers(0, 7)):
        copy = document.copy()
        key = draw(st.sampled_from([*copy] if isinstance(copy, dict) else range(len(copy))))
        if draw(st.integers(0, 7)):
            copy[key] = draw(altered(copy[key]))
        else:
            del copy[key]
        return copy
    return draw(st.sampled_from([*EDGES, -1, 0.5, None, True, "", "../x", [], [[]], {}, 1e999]))


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    with new_engine(tmp_path_factory.mktemp("state"), memory=64 * MIB, ttl=0) as made:
        yield made


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzed")
    volumes.ome_image(folder / "image", [VALUES])
    rows = {
        "n": [3, 1, None],
        "x": [0.5, 1, 2],
        "s": ["a", "", "b"],
        "t": np.arange(3).view("M8[s]"),
    }
    tables.write(folder / "rows.parquet", rows)
    volumes.n5(folder / "n5", VALUES.shape, "uint16", (4, 8, 5)).write(VALUES).result()
    sharded = create_array(folder / "zarr", VALUES.shape, "u2", (4, 4, 4), shards=VALUES.shape)
    sharded.write(VALUES).result()
    sharding = volumes.HEMIBRAIN_SHARDING | {"minishard_bits": 1, "shard_bits": 0}
    sharding |= {"preshift_bits": 0, "data_encoding": "raw", "minishard_index_encoding": "raw"}
    encoding = {"encoding": "compressed_segmentation", "chunk_size": [4, 4, 4]}
    encoding |= {"compressed_segmentation_block_size": [4, 4, 2], "sharding": sharding}
    volumes.precomputed(folder / "labels", (1, 4, 8, 8), "uint64", **encoding)[0] = VALUES
    return folder


@contextlib.contextmanager
def replaced(engine, path, data):
    """Once the file is back, its store must be read rightly again."""
    original = path.read_bytes()
    path.write_bytes(data)
    engine.expire_all()
    try:
        yield
    finally:
        path.write_bytes(original)
        engine.expire_all()
    assert_whole(engine, next(store for store in path.parents if store.name in STORES))


ARRAY_VIEWS = names_of(
    [*"zyx", "d0", "at_x", "flip", "transpose", "axes", "as", "window", "mask", "bin", "project"],
    [*"zy", "_step", "uint8", "float16", "_max", "_mode", "_mean"],
)
TABLE_VIEWS = names_of(
    ["cols", "drop", "rows", "shuffle", "shard", "ngram_2", "ngram", "split_n", "split_t"]
    + [f"where_{column}_{test}" for column in "nxst" for test in ("eq", "lt", "in")],
    [*"nxst", "of", "_even", "_gap", "_disjoint", "_step", "20170116", "T", "true"],
)


def open_view(engine, source, name):
    """Its tree and its `info.json`. None if there is no such view."""
    tree = Tree(source, engine)
    try:
        follow(tree.top, (name,))
    except (ViewError, NoSuchPathError):
        return None
    return tree, json.loads(tree.read(f"{name}/info.json"))


def csv_of(tree, name):
    """An empty line is a row whose only cell is null."""
    keeping_nulls = pyarrow.csv.ParseOptions(ignore_empty_lines=False)
    data = io.BytesIO(tree.read(f"{name}/data.csv"))
    return pyarrow.csv.read_csv(data, parse_options=keeping_nulls)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("z_1-3", VALUES[1:3]),
        ("flip_y", VALUES[:, ::-1]),
        ("as_float32", VALUES.astype("f4")),
        ("project_z_max", VALUES.max(0)),
    ],
)
def test_a_good_array_view_name_gives_its_values(engine, folder, name, expected):
    tree, _ = open_view(engine, folder / "image", name)
    np.testing.assert_array_equal(tree.load(name), expected, strict=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("rows_1-3", [1, None]), ("where_x_lt_1", [3]), ("where_s_eq_b", [None])],
)
def test_a_good_table_view_name_gives_its_rows(engine, folder, name, expected):
    tree, _ = open_view(engine, folder / "rows.parquet", name)
    assert csv_of(tree, name)["n"].to_pylist() == expected


@settings(max_examples=3 * fuzzed.max_examples)
@example("bin_2")
@given(ARRAY_VIEWS.map(lambda name: name.replace("/", "")))
def test_an_array_view_is_absent_or_what_its_info_says(engine, folder, name):
    if opened := open_view(engine, folder / "image", name):
        tree, info = opened
        values = tree.load(name)
        assert (list(values.shape), values.dtype) == (info["shape"], np.dtype(info["dtype"]))
        assert tree.read(f"{name}/data.raw", step=100) == values.tobytes()


@settings(max_examples=3 * fuzzed.max_examples)
@example("shuffle_1")
@given(TABLE_VIEWS.map(lambda name: name.replace("/", "")))
def test_a_table_view_is_absent_or_what_its_info_says(engine, folder, name):
    if opened := open_view(engine, folder / "rows.parquet", name):
        tree, info = opened
        assert csv_of(tree, name).num_rows == info["rows"]
        assert len(tree.read(f"{name}/data.csv")) == tree.node(f"{name}/data.csv").content().size


@fuzzed
@given(
    st.integers(16, 999), st.integers(0, 10**6), st.integers(0, 0o777), st.text("a, =", min_size=1)
)
def test_good_mount_options_are_understood(megabytes, seconds, umask, word):
    text = f'memory={megabytes}M,ttl={seconds},writable,umask={umask:o},profile="<{word}>"'
    assert Options(**given_options([text])) == Options(
        memory=megabytes * MIB, ttl=seconds, writable=True, umask=umask, profile=f"<{word}>"
    )


@fuzzed
@example("memory", "9" * 5000)
@example("ttl", "never")
@given(st.sampled_from(list(SPECS)), texts_of(*'=,"+ GM~/', "http://", "[", "never", "npy", "404"))
def test_a_mount_option_is_refused_or_sets_only_itself(name, value):
    with contextlib.suppress(UsageError):
        options, defaults = Options(**given_options([f"{name}={value}"])), Options()
        assert dataclasses.replace(options, **{name: getattr(defaults, name)}) == defaults
        assert getattr(options, name) is not None


MOUNT_FILE = {
    "version": 1,
    "options": {"ttl": 5, "cache_dir": "~/c"},
    "datasets": {
        "a": {"source": "image", "view": "z_1", "writable": True, "formats": ["npy"]},
        "b": {"overlay": ["a", "a"], "offsets": [[0, 0], [1, 1]], "fill_value": 1},
        "c": {"function": "numpy:sqrt", "input": "a", "halo": {"y": 1}},
    },
}


def plan_of(folder, document):
    lines = (f"{key}={json.dumps(value, separators=',=')}\n" for key, value in document.items())
    (path := folder / "a.toml").write_text("".join(lines))
    return plan_mount(str(path), {})


def test_a_good_mount_file_is_understood(folder):
    a, b, c = plan_of(folder, MOUNT_FILE).datasets
    assert (a.source, a.view) == (str(folder / "image"), ("z_1",))
    assert (a.options.writable, a.options.formats, a.options.ttl) == (True, {"npy"}, 5)
    assert (b.origin, c.origin, b.options.writable) == ("overlay(a, a)", "numpy:sqrt(a)", False)


@fuzzed
@given(st.fixed_dictionaries({key: st.just(v) | altered(v) for key, v in MOUNT_FILE.items()}))
def test_a_mount_file_is_refused_or_gives_what_it_says(folder, document):
    with contextlib.suppress(UsageError):
        plan = plan_of(folder, document)
        assert document["version"] == 1
        assert plan.options.ttl == float(document["options"].get("ttl", Options().ttl))
        assert [dataset.name for dataset in plan.datasets] == list(document["datasets"])


def corner_of(shape):
    return tuple(range(min(size, 8)) for size in shape)


def read_or_refuse(engine, path):
    """At most 8 elements an axis. None if it is refused, empty or no array."""
    with contextlib.suppress(CorruptDataError, MetadataError):
        array = volumes.open_array(engine, path)
        if hasattr(array, "read") and 0 not in array.shape:
            return array.read(corner_of(array.shape))
    return None


def assert_whole(engine, store):
    expected = VALUES[None].astype("u8") if store.name == "labels" else VALUES
    np.testing.assert_array_equal(read_or_refuse(engine, store), expected, strict=True)


def assert_tensorstore_agrees(store, found):
    """Where both accept it. Without a checksum, damage can make other values that are valid."""
    reopen = {"n5": volumes.n5, "labels": volumes.precomputed, "zarr": open_zarr}[store.name]
    if found is None:
        return
    try:
        theirs = reopen(store).translate_to[0]
        expected = (
            theirs[tuple(slice(len(part)) for part in corner_of(theirs.shape))].read().result()
        )
    except (ValueError, IndexError):
        return
    np.testing.assert_array_equal(found, expected, strict=True)


def open_zarr(path):
    return tensorstore.open({"driver": "zarr3", "kvstore": path.as_uri()}).result()


@pytest.mark.parametrize("name", STORES)
def test_an_undamaged_store_is_read(engine, folder, name):
    engine.expire_all()
    assert_whole(engine, folder / name)


@pytest.mark.parametrize("name", ["n5", "zarr", "labels"])
def test_the_comparison_with_tensorstore_notices_wrong_values(engine, folder, name):
    engine.expire_all()
    assert_tensorstore_agrees(folder / name, found := read_or_refuse(engine, folder / name))
    with pytest.raises(AssertionError):
        assert_tensorstore_agrees(folder / name, found + 1)


@fuzzed
@given(st.data())
def test_a_damaged_n5_block_header_harms_no_other_block(engine, folder, data):
    block = (path := folder / "n5/0/0/0").read_bytes()
    with replaced(engine, path, data.draw(damaged(block, slice(16)))):
        assert_tensorstore_agrees(folder / "n5", read_or_refuse(engine, folder / "n5"))
        other = volumes.open_array(engine, folder / "n5").read((range(4), range(8), range(5, 8)))
    np.testing.assert_array_equal(other, VALUES[..., 5:])


@fuzzed
@given(st.data())
def test_a_zarr_shard_index_never_gives_wrong_values(engine, folder, data):
    """It has a checksum, so damage must be seen."""
    shard = (path := folder / "zarr/c/0/0/0").read_bytes()
    with replaced(engine, path, changed := data.draw(damaged(shard, slice(-68, None)))):
        found = read_or_refuse(engine, folder / "zarr")
    if changed[-68:] == shard[-68:]:
        np.testing.assert_array_equal(found, VALUES)
    else:
        assert found is None


def lists_a_chunk_twice(shard):
    """Of a shard with two minishards, whose indices are raw."""
    for start, stop in struct.iter_unpack("<QQ", shard.ljust(32, b"\0")[:32]):
        index = shard[32 + start : 32 + stop]
        ids = np.cumsum(np.frombuffer(index[: len(index) // 24 * 8], "<u8"))
        if len(set(ids)) < len(ids):
            return True
    return False


@fuzzed
@given(st.data())
def test_a_precomputed_shard_is_refused_or_read_as_tensorstore_reads_it(engine, folder, data):
    shard = (path := folder / "labels/8_8_8/0.shard").read_bytes()
    where = data.draw(st.sampled_from([slice(32), slice(32, 80), slice(-48, None), slice(None)]))
    with replaced(engine, path, changed := data.draw(damaged(shard, where))):
        found = read_or_refuse(engine, folder / "labels")
        if not lists_a_chunk_twice(changed):  # then either entry may be taken
            assert_tensorstore_agrees(folder / "labels", found)


@pytest.mark.parametrize("key", ["n5/attributes.json", "labels/info", "zarr/zarr.json"])
@fuzzed
@given(data=st.data())
def test_metadata_is_refused_or_read_as_tensorstore_reads_it(engine, folder, key, data):
    document = data.draw(altered(json.loads((path := folder / key).read_text())))
    with replaced(engine, path, json.dumps(document).encode()):
        assert_tensorstore_agrees(path.parent, read_or_refuse(engine, path.parent))


@fuzzed
@given(st.data())
def test_ome_metadata_never_changes_the_pixels(engine, folder, data):
    document = data.draw(altered(json.loads((path := folder / "image/zarr.json").read_text())))
    with replaced(engine, path, json.dumps(document).encode()):
        found = read_or_refuse(engine, path.parent)
        assert_whole(engine, path.parent / "0")
    assert found is None or np.array_equal(found, VALUES)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_an_undamaged_petastorm_pickle_is_read(protocol):
    assert petastorm.read_schema(tables.petastorm_pickle(protocol)) == {
        "image": Declared("uint8", (None, 4), "CompressedImageCodec", "jpeg", True),
        "id": Declared("int64", (), None, None, False),
    }


@fuzzed
@given(st.data(), st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_a_petastorm_pickle_is_refused_or_names_only_what_it_holds(data, protocol):
    pickled = data.draw(damaged(tables.petastorm_pickle(protocol)))
    try:
        schema = petastorm.read_schema(pickled)
    except ValueError:
        return
    for name, declared in schema.items():
        json.dumps(vars(declared))  # as `info.json` will
        assert all(word.encode() in pickled for word in (name, declared.dtype) if word.isalnum())
        assert all(size is None or size >= 0 for size in declared.shape)


def abandon_a_commit(engine, folder):
    """Gives the array, the journal, and the values that the commit would leave."""
    shutil.rmtree(engine.state_dir / "journal", ignore_errors=True)
    stored = create(folder / "journalled", None, VALUES, chunks=(4, 8, 4), overwrite=True)
    engine.expire_all()
    mask = VALUES % 2 == 0
    path = journals.abandoned_journal(engine, folder / "journalled", VALUES + 1, mask)
    # Journals differ in length from run to run, and Hypothesis wants the same choices each time.
    path.write_bytes(path.read_bytes().ljust(4096, b"\0"))
    return stored, path, VALUES + mask


def test_an_undamaged_journal_is_replayed(engine, folder):
    stored, _, committed = abandon_a_commit(engine, folder)
    np.testing.assert_array_equal(stored[...], VALUES)
    assert journals.recover(engine) == []
    np.testing.assert_array_equal(stored[...], committed)


@settings(max_examples=fuzzed.max_examples // 3)
@given(st.data())
def test_a_damaged_journal_is_replayed_whole_or_not_at_all(engine, folder, data):
    stored, path, committed = abandon_a_commit(engine, folder)
    path.write_bytes(data.draw(damaged(path.read_bytes(), slice(2048))))
    problems = journals.recover(engine)
    np.testing.assert_array_equal(stored[...], VALUES if problems else committed)
