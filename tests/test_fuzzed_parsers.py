"""Our own parsers, given damaged and random input: the right answer or a named error, and no other.

An exception of any other type would reach a user as a traceback.
"""

import contextlib
import json
import pickle
import shutil
import struct

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fsmount.config.mount_file import plan_mount
from fsmount.config.options import SPECS, Options, parse_options
from fsmount.errors import NoSuchPathError, UsageError
from fsmount.paths.base import follow
from fsmount.store.conventions import petastorm
from fsmount.store.errors import CorruptDataError, MetadataError, ViewError
from fsmount.store.runtime.engine import MIB
from fsmount.tree.nodes import Folder
from tests.support import journals, tables, volumes
from tests.support.needs import IS_LONG
from tests.support.saving import create, noise
from tests.support.unmounted import Tree, create_array, new_engine

fuzzed = settings(max_examples=5000 if IS_LONG else 60)
VALUES = noise((4, 8, 8))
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
    original = path.read_bytes()
    path.write_bytes(data)
    engine.expire_all()
    try:
        yield
    finally:
        path.write_bytes(original)


ARRAY_VIEWS = names_of(
    [*"zyx", "d0", "at_x", "flip", "transpose", "axes", "as", "window", "mask", "bin", "project"],
    [*"zy", "_step", "uint8", "float16", "_max", "_mode", "_mean"],
)
TABLE_VIEWS = names_of(
    ["cols", "drop", "rows", "shuffle", "shard", "ngram_2", "ngram", "split_n", "split_t"]
    + [f"where_{column}_{test}" for column in "nxst" for test in ("eq", "lt", "in")],
    [*"nxst", "of", "_even", "_gap", "_disjoint", "_step", "20170116", "T", "true"],
)


@pytest.mark.parametrize(
    ("source", "names", "file"),
    [("image", ARRAY_VIEWS, "data.npy"), ("rows.parquet", TABLE_VIEWS, "data.csv")],
    ids=["arrays", "tables"],
)
@settings(max_examples=3 * fuzzed.max_examples)
@given(data=st.data())
def test_a_view_name_is_readable_or_absent(engine, folder, source, names, file, data):
    tree, name = Tree(folder / source, engine), data.draw(names).replace("/", "")
    try:
        view = follow(tree.top, (name,))
    except (ViewError, NoSuchPathError):
        return
    assert isinstance(view, Folder)
    assert len(tree.read(f"{name}/{file}")) == view.child(file).content().size
    assert json.loads(tree.read(f"{name}/info.json"))


@fuzzed
@example("memory", "9" * 5000)
@given(st.sampled_from(list(SPECS)), texts_of(*'=,"+ GM~/', "http://", "[", "never", "npy", "404"))
def test_a_mount_option_is_understood_or_refused(name, value):
    with contextlib.suppress(UsageError):
        assert isinstance(parse_options([f"{name}={value}"]), Options)


@fuzzed
@given(st.data())
def test_a_mount_file_is_understood_or_refused(folder, data):
    datasets = {
        "a": {"source": "image", "view": "z_1", "writable": True, "formats": ["npy"]},
        "b": {"overlay": ["a", "a"], "offsets": [[0, 0], [1, 1]], "fill_value": 1},
        "c": {"function": "numpy:sqrt", "input": "a", "halo": {"y": 1}},
    }
    document = {"version": 1, "options": {"ttl": 5, "cache_dir": "~/c"}, "datasets": datasets}
    tops = {key: data.draw(st.just(value) | altered(value)) for key, value in document.items()}
    lines = (f"{key}={json.dumps(value, separators=',=')}\n" for key, value in tops.items())
    (path := folder / "a.toml").write_text("".join(lines))
    with contextlib.suppress(UsageError):
        assert plan_mount(str(path), {}).datasets


def read_or_refuse(engine, path):
    """None if it is refused."""
    with contextlib.suppress(CorruptDataError, MetadataError):
        array = volumes.open_array(engine, path)
        if hasattr(array, "read") and 0 not in array.shape:
            return array.read(tuple(range(min(size, 8)) for size in array.shape))
    return None


@fuzzed
@given(st.data())
def test_an_n5_block_header(engine, folder, data):
    block = (path := folder / "n5/0/0/0").read_bytes()
    with replaced(engine, path, data.draw(damaged(block, slice(16)))):
        found = read_or_refuse(engine, folder / "n5")
    assert found is None or np.array_equal(found[..., 5:], VALUES[..., 5:])


@fuzzed
@given(st.data())
def test_a_zarr_shard_index_never_gives_wrong_values(engine, folder, data):
    """It has a checksum, so damage must be seen."""
    shard = (path := folder / "zarr/c/0/0/0").read_bytes()
    with replaced(engine, path, data.draw(damaged(shard, slice(-68, None)))):
        found = read_or_refuse(engine, folder / "zarr")
    assert found is None or np.array_equal(found, VALUES)


@fuzzed
@given(st.data())
def test_a_precomputed_shard(engine, folder, data):
    shard = (path := folder / "labels/8_8_8/0.shard").read_bytes()
    where = data.draw(st.sampled_from([slice(32), slice(32, 80), slice(-48, None), slice(None)]))
    with replaced(engine, path, data.draw(damaged(shard, where))):
        found = read_or_refuse(engine, folder / "labels")
    assert found is None or found.shape == (1, *VALUES.shape)


@pytest.mark.parametrize(
    "key", ["n5/attributes.json", "labels/info", "zarr/zarr.json", "image/zarr.json"]
)
@fuzzed
@given(data=st.data())
def test_metadata(engine, folder, key, data):
    document = data.draw(altered(json.loads((folder / key).read_text())))
    with replaced(engine, folder / key, json.dumps(document).encode()):
        found = read_or_refuse(engine, (folder / key).parent)
    assert found is None or found.size <= 8**found.ndim


@fuzzed
@given(st.data(), st.integers(0, pickle.HIGHEST_PROTOCOL))
def test_a_petastorm_pickle(data, protocol):
    pickled = data.draw(damaged(tables.petastorm_pickle(protocol)))
    with contextlib.suppress(ValueError):
        for name, declared in petastorm.read_schema(pickled).items():
            assert json.dumps({name: vars(declared)})


@settings(max_examples=fuzzed.max_examples // 3)
@given(st.data())
def test_a_damaged_journal_is_replayed_whole_or_not_at_all(engine, folder, data):
    shutil.rmtree(engine.state_dir / "journal", ignore_errors=True)
    stored = create(folder / "journalled", None, VALUES, chunks=(4, 8, 4), overwrite=True)
    engine.expire_all()
    mask = VALUES % 2 == 0
    path = journals.abandoned_journal(engine, folder / "journalled", VALUES + 1, mask)
    # Journals differ in length from run to run, and Hypothesis wants the same choices each time.
    path.write_bytes(data.draw(damaged(path.read_bytes().ljust(4096, b"\0"), slice(2048))))
    problems = journals.recover(engine)
    np.testing.assert_array_equal(stored[...], VALUES if problems else VALUES + mask)
