"""Every type under every transform: the rows and filters must be those of what was written."""

import datetime
import math
import operator
import uuid
from decimal import Decimal

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import transforms
from pyiceberg.avro.reader import DoubleReader

import fsmount
from fsmount.api.addresses import Address
from fsmount.api.tables.lakes import append_to_lake, lake_at
from tests.support import lakes
from tests.support.lakes import ids_in, rows_of
from tests.support.needs import IS_LONG

TIMES = [datetime.datetime(1969, 12, 31, 23, 59, 59, 999_999), datetime.datetime(2024, 1, 1)]
TIMES += [datetime.datetime(2024, 1, 1, 0, 0, 0, 1500)]
DAYS = [datetime.date(1969, 12, 31), datetime.date(2024, 2, 29), datetime.date(9999, 12, 31)]
VALUES = {
    "boolean": (pa.bool_(), [True, False]),
    "int": (pa.int32(), [-5, 0, 2**31 - 1]),
    "long": (pa.int64(), [-5, 0, 2**53 + 1]),
    "float": (pa.float32(), [-2.5, 0.1, 3e30]),
    "double": (pa.float64(), [0.001, 0.0010000000001, 16777217.0, -1e-60, 1e60]),
    "decimal": (pa.decimal128(9, 2), [Decimal("0.05"), Decimal("1.28"), Decimal("100.00")]),
    "negative": (pa.decimal128(30, 2), [Decimal("-1.50"), Decimal("-0.05"), Decimal("1.50")]),
    "date": (pa.date32(), DAYS),
    "time": (pa.time64("us"), [each.time() for each in TIMES]),
    "local": (pa.timestamp("us"), TIMES),
    "instant": (pa.timestamp("us", "UTC"), TIMES),
    "string": (pa.string(), ["a" * 40 + "z", "null", "é:x", "007"]),
    "binary": (pa.binary(), [b"abc", b"\0\1", b"\xff\xfe"]),
    "fixed": (pa.binary(2), [b"ab", b"\0\xff"]),
    "uuid": (pa.uuid(), [uuid.UUID(int=7).bytes, uuid.UUID(int=2**127).bytes]),
}
TRANSFORMS = {
    "identity": list(VALUES),
    # pyiceberg cannot write buckets of times of day.
    "bucket[4]": [name for name in VALUES if name not in ("boolean", "float", "double", "time")],
    "truncate[2]": ["int", "long", "decimal", "negative", "string", "binary"],
    "year": ["date", "local", "instant"],
    "month": ["date", "local", "instant"],
    "day": ["date", "local", "instant"],
    "hour": ["local", "instant"],
    "void": ["long", "string"],
}
ICEBERG = [(how, name) for how, names in TRANSFORMS.items() for name in names]
DELTA = [name for name in VALUES if name not in ("time", "binary", "fixed", "uuid")]


def rows_with(kind, values):
    return pa.table({"k": pa.array([*values, None], kind), "id": range(len(values) + 1)})


def new_iceberg(folder, rows, how="identity", **properties):
    catalog = lakes.iceberg_catalog(folder / "catalog.db", folder)
    table = catalog.create_table("n.t", rows.schema, properties=properties)
    table.update_spec().add_field("k", transforms.parse_transform(how)).commit()
    return table


def append(folder, rows):
    """As `write_table` does, but with any of Arrow's types."""
    address = Address.parse(folder, "", {"ttl": 0})
    append_to_lake(address, lake_at(address), [rows])


def spelled(value):
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=None).isoformat()
    return str(value).lower().replace("+", "")


def check(folder, rows):
    table, values = fsmount.open(folder, ttl=0), rows["k"].to_pylist()
    assert table.to_arrow().sort_by("id").to_pylist() == rows.to_pylist()
    assert ids_in(table.view("where_k_null").to_arrow()) == [len(rows) - 1]
    for value in (each for each in values[:-1] if not isinstance(each, bytes)):
        for name in ("eq", "ne", "lt", "le", "gt", "ge"):
            passes = getattr(operator, name)
            expected = [n for n, each in enumerate(values[:-1]) if passes(each, value)]
            view = f"where_k_{name}_{spelled(value)}"
            assert ids_in(table.view(view).to_arrow()) == expected, view


@pytest.mark.parametrize(
    ("how", "name"), ICEBERG if IS_LONG else [("identity", "double"), ("bucket[4]", "decimal")]
)
def test_iceberg(tmp_path, how, name):
    table = new_iceberg(tmp_path, rows := rows_with(*VALUES[name]), how)
    append(tmp_path / "n/t", rows)
    assert table.refresh().scan().to_arrow().sort_by("id").to_pylist() == rows.to_pylist()
    check(tmp_path / "n/t", rows)


@pytest.mark.parametrize("name", DELTA if IS_LONG else ["double"])
def test_delta(tmp_path, name):
    rows = rows_with(*VALUES[name])
    deltalake.DeltaTable.create(tmp_path, rows.schema, partition_by=["k"])
    append(tmp_path, rows)
    assert rows_of(lakes.read_delta(tmp_path)) == rows_of(rows)
    check(tmp_path, rows)


def test_bytes_that_deltalake_escaped(tmp_path):
    deltalake.write_deltalake(tmp_path, rows := rows_with(*VALUES["binary"]), partition_by=["k"])
    with pytest.raises(fsmount.Error, match="would not read back"):
        append(tmp_path, rows)
    check(tmp_path, rows)


def test_delta_keeps_floats_that_are_not_ordinary(tmp_path):
    rows = rows_with(pa.float64(), [math.nan, math.inf, -math.inf, 0.0])
    deltalake.DeltaTable.create(tmp_path, rows.schema, partition_by=["k"])
    append(tmp_path, rows)
    table = fsmount.open(tmp_path, ttl=0)
    assert repr(rows_of(table.to_arrow())) == repr(rows_of(rows))
    for value, expected in ("eq_nan", [0]), ("ne_0", [0, 1, 2]), ("gt_0", [1]):
        assert ids_in(table.view(f"where_k_{value}").to_arrow()) == expected


def test_doubles_that_pyiceberg_rounded_in_a_manifest(tmp_path, monkeypatch):
    rows = rows_with(*VALUES["double"])
    table = new_iceberg(tmp_path, rows)
    table.append(pa.concat_tables([rows, pa.table({"k": [5.0], "id": [99]})]))
    with monkeypatch.context() as patch:
        patch.setattr(DoubleReader, "read", lambda _, decoder: decoder.read_double())
        table.delete("id = 99")
    check(tmp_path / "n/t", rows)


def test_a_double_that_only_the_manifest_has_outlasts_our_merging_it(tmp_path):
    merging = {"commit.manifest-merge.enabled": "true", "commit.manifest.min-count-to-merge": "2"}
    table = new_iceberg(tmp_path, rows := rows_with(pa.float64(), [0.001]), **merging)
    table.append(rows[:1])
    (path,) = (tmp_path / "n/t/data").rglob("*.parquet")
    pq.write_table(pq.ParquetFile(path).read(["id"]), path)
    append(tmp_path / "n/t", rows[1:])
    assert len(table.refresh().current_snapshot().manifests(table.io)) == 1
    check(tmp_path / "n/t", rows)


def test_rows_that_pyiceberg_would_drop_or_repeat_are_refused(tmp_path):
    table = new_iceberg(tmp_path, rows_with(pa.float64(), []))
    for values, reason in ([1.0, math.nan], "by NaN"), ([0.0, -0.0], "from 0.0"):
        with pytest.raises(fsmount.Error, match=reason):
            append(tmp_path / "n/t", rows_with(pa.float64(), values))
    assert not table.refresh().snapshots()
