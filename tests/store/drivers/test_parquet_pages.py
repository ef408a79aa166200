"""Row groups whose pages are cut on their way to pyarrow, beside pyarrow's own reading."""

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fsmount.store.drivers.parquet import thrift
from fsmount.store.drivers.parquet.pages import decompression, runs, values
from fsmount.store.drivers.parquet.pages.chunk import Chunk, _read_header
from fsmount.store.drivers.parquet.pages.file import read_batches
from fsmount.store.drivers.parquet.pages.stream import Stream
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import CorruptDataError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.opening import open_store
from fsmount.store.runtime.engine import MIB
from fsmount.store.tables.nested import retyped
from fsmount.store.tables.table import BLOCK_BYTES
from tests.support import corpus
from tests.support.large_tables import mixed_rows
from tests.support.tables import every_type
from tests.support.unmounted import new_engine

ONE_PAGE = {"data_page_size": 1 << 30, "dictionary_pagesize_limit": 1 << 30}


@pytest.fixture
def open_table(tmp_path):
    """With a cache that cannot hold a dictionary of a few megabytes."""
    with new_engine(tmp_path / "state", memory=2 * MIB, spill_size=64 * MIB) as engine:
        yield lambda path: open_catalog(open_store(str(path), StoreOptions()), engine).open("")


def cut_and_read(part, group=0):
    leaves = range(part.footer().num_columns)
    settings = {"rows": 30_011, "int96_unit": "us", "largest_page": 0, "window": MIB}
    with part.decoding():
        return pa.Table.from_batches(read_batches(part, group, leaves, **settings))


def check(part, path, group=0):
    found = cut_and_read(part, group)
    expected = pq.ParquetFile(path, coerce_int96_timestamp_unit="us").read_row_group(group)
    for field in part.schema:
        ours, theirs = (
            pa.chunked_array([retyped(c, field.type) for c in rows[field.name].chunks])
            for rows in (found, expected)
        )
        # NaN differs from itself.
        assert ours.equals(theirs) or repr(ours.to_pylist()) == repr(theirs.to_pylist()), field


def varied_rows(count=80_000):
    random = np.random.default_rng(0)
    offsets = np.append(0, np.cumsum(random.integers(0, 4, count)))
    items = pa.array(random.random(offsets[-1]), mask=random.random(offsets[-1]) < 0.1)
    lists = pa.ListArray.from_arrays(offsets, items, mask=pa.array(random.random(count) < 0.1))
    blobs = pa.array([random.bytes(size) for size in (0, 5, 300_000, 700_000)] + [None])
    texts = pa.array([f"text number {n} of many" for n in random.integers(0, count, count)])
    rare = np.where(np.arange(count) % 9001, 4, np.arange(count) % 4)
    rows = mixed_rows(count).append_column("lists", lists).append_column("text", texts)
    return rows.append_column("blob", blobs.take(rare))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"use_dictionary": False, "write_page_checksum": True},
        {"compression": "zstd", "data_page_version": "2.0"},
        {"compression": "none", "use_deprecated_int96_timestamps": True},
        {"compression": "gzip", "compression_level": 1, "use_dictionary": False},
        {"compression": "brotli", "compression_level": 1},
        {"compression": "lz4"},
        {"use_dictionary": False, "column_encoding": {"id": "DELTA_BINARY_PACKED"}},
    ],
    ids=str,
)
def test_what_pyarrow_writes(open_table, tmp_path, settings):
    pq.write_table(varied_rows(), path := tmp_path / "t.parquet", **ONE_PAGE, **settings)
    check(open_table(path).parts[0], path)


def test_what_duckdb_writes(open_table, tmp_path):
    duckdb.from_arrow(varied_rows()).write_parquet(str(path := tmp_path / "t.parquet"))
    check(open_table(path).parts[0], path)


@pytest.mark.parametrize("use_dictionary", [True, False])
def test_every_type(open_table, tmp_path, use_dictionary):
    pq.write_table(every_type(), path := tmp_path / "t.parquet", use_dictionary=use_dictionary)
    check(open_table(path).parts[0], path)


@corpus.needs_corpus
@pytest.mark.parametrize("entry", corpus.entries("parquet", "petastorm"), ids=lambda e: e["source"])
def test_what_others_have_written(open_table, entry):
    part = open_table(corpus.ROOT / entry["source"]).parts[-1]
    for group in np.flatnonzero(part.group_rows)[:2].tolist():
        check(part, part.location.url, group)


def test_no_page_is_left_large(open_table, tmp_path):
    noise = np.random.default_rng(0).bytes(12 * MIB)
    cells = [noise[at : at + 8192] for at in range(0, len(noise), 8192)]
    pq.write_table(pa.table({"cell": cells}), path := tmp_path / "t.parquet")
    pages, sizes = Stream(Chunk(open_table(path).parts[0], 0, 0, 2 * MIB, MIB).pages()), []
    while pages.peek(1):
        sizes.append((page := _read_header(pages, 0)).size)
        pages.skip(page.stored_size)
    assert sum(sizes) > len(noise)
    assert max(sizes) <= 2 * MIB


def test_indices_are_cut_while_pyarrow_keeps_a_small_dictionary():
    numbers = np.random.default_rng(0).integers(0, 8, 1001).astype(np.uint32)
    indices = values.Indices(Stream([b"\3", runs.encode(numbers, 3)]))
    for part in (numbers[:500], numbers[500:]):
        count, body = indices.take(len(part))
        np.testing.assert_array_equal(values.Indices(Stream([body])).numbers.take(count), part)


def test_the_specifications_example_of_packing_even_without_its_padding():
    packed = bytes([3, 0b10001000, 0b11000110, 0b11111010])
    assert runs.Runs(Stream([packed]), 3).take(8).tolist() == list(range(8))
    assert runs.Runs(Stream([packed[:-1]]), 3).take(5).tolist() == list(range(5))
    with pytest.raises(pa.ArrowInvalid):
        runs.Runs(Stream([packed[:-1]]), 3).take(6)


def test_snappy_with_a_long_literal_and_a_distant_reference():
    noise = np.random.default_rng(0).bytes(MIB)
    literal = bytes([63 << 2]) + (MIB - 1).to_bytes(4, "little") + noise
    stored = thrift.varint(MIB + 64) + literal + bytes([63 << 2 | 3]) + MIB.to_bytes(4, "little")
    pieces = (stored[at : at + 1000] for at in range(0, len(stored), 1000))
    found = decompression.decompress("SNAPPY", Stream(pieces), lambda: stored)
    assert b"".join(found) == noise + noise[:64]


@pytest.mark.parametrize("has_checksums", [True, False])
def test_damage_is_an_error_that_names_the_part(open_table, tmp_path, has_checksums):
    """Without checksums it may also give other values, as it does in pyarrow."""
    rows = varied_rows(300).drop_columns("blob")
    pq.write_table(rows, path := tmp_path / "t.parquet", write_page_checksum=has_checksums)
    healthy, random, failures = path.read_bytes(), np.random.default_rng(0), []
    for number in range(150):
        damaged = bytearray(healthy)
        place = random.integers(4, len(healthy) - pq.read_metadata(path).serialized_size - 8)
        damaged[place] ^= 0xFF
        (copy := tmp_path / f"{number}.parquet").write_bytes(damaged)
        try:
            found = cut_and_read(open_table(copy).parts[0])
        except CorruptDataError as error:
            failures.append(copy.name in str(error))
        else:
            assert not has_checksums or found.equals(rows.slice(0, len(found)))
    assert failures
    assert all(failures)


@pytest.mark.parametrize("writer", ["pyarrow", "duckdb"])
def test_blocks_stay_small_where_a_dictionary_hides_large_values(open_table, tmp_path, writer):
    random, path = np.random.default_rng(0), tmp_path / "t.parquet"
    cells = pa.array([random.bytes(50_000) for _ in range(3)]).take(np.arange(1000) % 3)
    if writer == "duckdb":
        duckdb.from_arrow(pa.table({"cell": cells})).write_parquet(str(path))
    else:
        pq.write_table(pa.table({"cell": cells}), path)
    assert max(rows.nbytes for rows in open_table(path).batches()) < 1.1 * BLOCK_BYTES
