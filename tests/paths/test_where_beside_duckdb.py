"""`where_` on random tables, stored and partitioned, beside DuckDB's answer for the same rows."""

import datetime
import math
import os
import random
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fsmount.names import escape
from tests.support.folders import offline_duckdb
from tests.support.needs import IS_LONG
from tests.support.unmounted import Tree

FIRST_SEED = int(os.environ.get("FSMOUNT_TEST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + (10 if IS_LONG else 1))
VIEWS_OF_A_TABLE = 25 if IS_LONG else 4
SIGNS = {"eq": "=", "ne": "<>", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

NOON = datetime.datetime(2024, 1, 15, 12)
MOMENTS = [NOON + datetime.timedelta(seconds=s) for s in (-2e9, -43200, 0, 0.25, 0.5, 19800, 9e6)]
INSTANTS = [moment.replace(tzinfo=datetime.UTC) for moment in MOMENTS]
FLOATS = [-math.inf, -2.5, 0.0, 1e-7, 0.1, 2.0, 9.5, 10.25, 1e20, math.inf, math.nan]
CENTS = [Decimal(text) for text in ("-10.00", "-0.05", "0.00", "1.50", "9.99", "10.10")]
# Arrow's type, DuckDB's, and the values.
PARTITIONABLE = {
    "bool": (pa.bool_(), "boolean", [False, True]),
    "int32": (pa.int32(), "integer", [-20, -3, 0, 2, 9, 10, 100]),
    "int64": (pa.int64(), "bigint", [-(2**63), -1, 5, 2**53, 2**53 + 1, 2**63 - 1]),
    "uint64": (pa.uint64(), "ubigint", [0, 7, 2**63, 2**64 - 2, 2**64 - 1]),
    "float64": (pa.float64(), "double", FLOATS),
    "decimal": (pa.decimal128(9, 2), "decimal(9, 2)", CENTS),
    "text": (pa.string(), "varchar", ["", "007", "10", "9", "NULL", "Z", "a b", "a+b/c=%41", "é"]),
    "date": (pa.date32(), "date", sorted({moment.date() for moment in MOMENTS})),
    "time": (pa.time64("us"), "time", sorted({moment.time() for moment in MOMENTS})),
    "naive": (pa.timestamp("us"), "timestamp", MOMENTS),
    "nanoseconds": (pa.timestamp("ns"), "timestamp_ns", MOMENTS),
    "zoned": (pa.timestamp("us", "Asia/Kolkata"), "timestamptz", INSTANTS),
}
KINDS = PARTITIONABLE | {
    "int8": (pa.int8(), "tinyint", [-128, -1, 0, 127]),
    "uint32": (pa.uint32(), "uinteger", [0, 2**31, 2**32 - 1]),
    "float32": (pa.float32(), "float", [-0.0, *FLOATS]),
    "wide": (pa.decimal128(38, 20), "decimal(38, 20)", [*CENTS, Decimal("1e-20")]),
    "milliseconds": (pa.timestamp("ms", "America/New_York"), "timestamptz", INSTANTS),
    "bytes": (pa.binary(), "blob", [b"", b"A", b"a", b"ab", b"z z"]),
    "uuid": (pa.uuid(), "uuid", [uuid.UUID(int=n) for n in (0, 9, 2**127, 2**128 - 1)]),
    "category": (pa.dictionary(pa.int8(), pa.string()), "varchar", ["b", "a", "c"]),
}
TABLES = [(kind, "stored") for kind in KINDS]
TABLES += [(kind, writer) for kind in PARTITIONABLE for writer in ("duckdb", "pyarrow")]


@pytest.fixture(scope="module")
def database():
    with offline_duckdb() as connection:
        yield connection


def plain(value):
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.decode() if isinstance(value, bytes) else str(value)


def spelled(value, chance):
    """In any of the ways that a view takes."""
    if isinstance(value, datetime.datetime) and value.tzinfo:
        minutes = chance.choice([0, 330, -480])
        value = value.astimezone(datetime.timezone(datetime.timedelta(minutes=minutes)))
        if not minutes and chance.random() < 0.5:
            value = value.replace(tzinfo=None)
    if isinstance(value, datetime.date) and chance.random() < 0.5:
        text = value.isoformat()
        return text[:19].replace("-", "").replace(":", "") + text[19:]
    return plain(value).lower() if isinstance(value, bool) else plain(value)


def random_test(column, sql_type, values, chance):
    """A view's name, and the same in SQL."""
    test = chance.choice([*SIGNS, "in", "null", "notnull"])
    if test.endswith("null"):
        return f"where_{column}_{test}", f"{column} is {test.removesuffix('null')} null"
    operands = chance.sample(values, 2 if test == "in" else 1)
    name = "+".join(escape(spelled(operand, chance)) for operand in operands)
    literals = ", ".join(f"'{plain(operand)}'::{sql_type}" for operand in operands)
    sql = f"{column} {SIGNS.get(test, 'in')} ({literals})"
    if sql_type in ("float", "double") and test in ("lt", "le", "gt", "ge"):
        sql += f" and not isnan({column}) and not isnan({literals})"  # DuckDB puts NaN above all
    return f"where_{column}_{test}_{name}", sql


@pytest.mark.parametrize("seed", SEEDS)
def test_where_finds_the_rows_that_duckdb_finds(seed, database, tmp_path, engine):
    for kind, writer in TABLES:
        chance, folder = random.Random(f"{seed} {kind} {writer}"), tmp_path / f"{kind}-{writer}"
        arrow_type, sql_type, values = KINDS[kind]
        cells = [*values, None, *chance.choices([*values, None], k=12)]
        if chance.random() < 0.5:  # or else row groups hold runs, which statistics rule out
            chance.shuffle(cells)
        if kind == "uuid":
            cells = [cell and cell.bytes for cell in cells]
        numbers = [chance.choice([None, 1, 2, 3]) for _ in cells]
        rows = pa.table({"row": range(len(cells)), "n": numbers, "k": pa.array(cells, arrow_type)})
        database.register("written", rows)
        database.execute("create or replace table t as from written")
        if writer == "duckdb":
            database.execute(f"copy t to '{folder}' (format parquet, partition_by k)")
        else:
            by = ["k"] * (writer == "pyarrow")
            pq.write_to_dataset(rows, folder, by or None, row_group_size=3, use_threads=False)
        tree = Tree(folder, engine)
        for _ in range(VIEWS_OF_A_TABLE):
            tests = [random_test("k", sql_type, values, chance)]
            if chance.random() < 0.4:
                other = chance.choice([("k", sql_type, values), ("n", "bigint", [1, 2, 3])])
                tests.append(random_test(*other, chance))
            views, clauses = zip(*tests, strict=True)
            expected = database.sql(f"select row from t where {' and '.join(clauses)}").fetchall()
            found = tree.read("/".join([*views, "cols_row.csv"])).split()[1:]
            assert sorted((int(row),) for row in found) == sorted(expected), (kind, writer, views)
