"""Hive's folders: the types of their values, the order of their parts, and where new rows go."""

import datetime
import os
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest

from fsmount.store.writing.tables.fitting import MisfitError
from tests.support.folders import offline_duckdb
from tests.support.tables import write

NULL = "__HIVE_DEFAULT_PARTITION__"
DAY = datetime.date(2024, 1, 5)
MOMENT = datetime.datetime(2024, 1, 5, 1, 2, 3)
INSTANT = MOMENT.replace(tzinfo=datetime.UTC)


def partitioned(root, *spellings):
    for number, spelled in enumerate(spellings):
        write(root / f"t/k={spelled}/0.parquet", {"v": [number]})


def folders(root):
    return {name.removeprefix("k=") for name in os.listdir(root / "t") if "=" in name}


# The spellings are those of DuckDB, pyarrow, Spark 3.5, Polars 2.2 and Dask.
@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("int32", {"2": 2, "10": 10, "-1": -1, "NULL": None, NULL: None, "": None}),
        ("int32", {"01": 1, "09": 9, "10": 10}),
        ("int64", {"3000000000": 3 * 10**9, "%3CNA%3E": None}),
        ("decimal128(38, 0)", {str(10**25): 10**25, "1": 1}),
        ("double", {"1": 1, "1.0E20": 1e20, "1e-07": 1e-7, "2e%2B20": 2e20, "3e+20": 3e20}),
        ("double", {"-Infinity": -float("inf"), "inf": float("inf"), "0.5": 0.5}),
        ("double", {"0.10000000149011612": 0.10000000149011612, "3.0": 3}),
        ("decimal128(38, 2)", {"1.50": Decimal("1.5"), "-10.25": Decimal("-10.25")}),
        ("bool", {"true": True, "False": False, "None": None}),
        ("date32[day]", {"2024-01-05": DAY, "null": None}),
        ("time64[us]", {"01%3A02%3A03": MOMENT.time()}),
        ("timestamp[us]", {"2024-01-05 01%3A02%3A03": MOMENT, "NaT": None}),
        ("timestamp[us]", {"2024-01-05": MOMENT.replace(hour=0, minute=0, second=0),
                           "2024-01-05T01:02:03": MOMENT}),
        ("timestamp[ns]", {"2024-01-05%2001%3A02%3A03.000000000": MOMENT}),
        ("timestamp[us, tz=UTC]", {"2024-01-05%2006%3A32%3A03.000000+05%3A30": INSTANT,
                                   "2024-01-05%2001%3A02%3A03%2B00": INSTANT}),
        ("string", {"007": "007", "x": "x", "NULL": "NULL", "": "", NULL: None}),
        ("string", {"007": "007", "7": "7"}),
        ("string", {"1.9": "1.9", "1.10": "1.10"}),
        ("string", {"12e3": "12e3", "1": "1"}),
        ("string", {"none": "none", "5": "5"}),
        ("string", {"+49": "+49"}),
        ("string", {"2024-13-01": "2024-13-01", "2024-01-01": "2024-01-01"}),
        ("string", {"a b+c%2F%C3%A9%25": "a b+c/é%", "50%de": "50%de", "é": "é"}),
    ],
)  # fmt: skip
def test_the_folders_names_give_the_type(root, tree, kind, values):
    partitioned(root, *values)
    rows = tree.rows("t").sort_by("v")
    assert (str(rows["k"].type), rows["k"].to_pylist()) == (kind, [*values.values()])


def test_a_column_that_names_two_folders_has_the_outer_ones_value(root, tree):
    write(root / "t/k=1/k=2/0.parquet", {"v": [0]})
    with offline_duckdb() as database:
        [(expected,)] = database.sql(f"select k from '{root}/t/*/*/*.parquet'").fetchall()
    assert tree.column("t", "k") == [expected]


def test_dates_are_compared_as_dates(root, tree):
    days = "(1, date '2024-01-14'), (2, date '2024-01-15'), (3, date '2024-02-01')"
    with offline_duckdb() as database:
        rows = f"from (values {days}) t(v, day)"
        database.execute(f"copy ({rows}) to '{root}/t' (format parquet, partition_by day)")
    assert tree.column("t/where_day_ge_20240115") == [2, 3]
    assert tree.column("t/where_day_lt_20240115") == [1]


def test_null_is_a_null_among_text_only_if_an_early_duckdb_wrote_it(root, tree):
    with offline_duckdb() as database:
        rows = "from (values (1, 'a'), (2, 'NULL')) t(v, k)"
        database.execute(f"copy ({rows}) to '{root}/t' (format parquet, partition_by k)")
        [(version,)] = database.sql("select version()").fetchall()
    assert tree.column("t/where_k_null") == []
    for part in (root / "t").glob("*/*"):
        early = b"v1.3.2".ljust(len(version))
        (changed := part.with_name("new")).write_bytes(
            part.read_bytes().replace(version.encode(), early)
        )
        changed.replace(part)
    tree.append("t", "v,k\n3,\n")
    assert (tree.column("t/where_k_null"), folders(root)) == ([2, 3], {"a", "NULL"})
    with pytest.raises(MisfitError, match="cannot name a folder"):
        tree.append("t", 'v,k\n4,"NULL"\n')


def test_text_that_the_writer_declared_stays_text(root, tree):
    write(root / "held/id=007/0.parquet", {"id": ["007"]})
    write(root / "held/id=008/0.parquet", {"v": [1]})
    assert (tree.column("held", "id"), tree.info("held")["notes"]) == (["007", "008"], [])
    write(root / "held/id=9/0.parquet", {"id": ["009"]})
    assert tree.column("held", "id")[-1] == "009"
    assert tree.info("held")["notes"] == ["id is as the parts hold it, though their folders differ"]
    frame = pd.DataFrame({"v": [1], "zip": ["02134"], "day": [str(DAY)], "dose": [2.0]})
    frame.to_parquet(root / "t", partition_cols=["zip", "day", "dose"])
    assert tree.rows("t").to_pylist() == [{"v": 1, "zip": "02134", "day": DAY, "dose": 2}]
    assert tree.rows("t")["dose"].type == pa.float64()


def test_time_spans_are_not_shown_as_their_counts(root, tree):
    frame = pd.DataFrame({"v": [1, 2], "k": pd.to_timedelta([1, 2], "s")})
    frame.to_parquet(root / "t", partition_cols=["k"])
    assert tree.column("t", "k") == frame["k"].tolist()
    tree.append("t", {"v": [3], "k": [datetime.timedelta(seconds=3)]})
    one, *others = sorted(map(int, folders(root)))
    assert others == [2 * one, 3 * one]


@pytest.mark.parametrize(
    ("existing", "cells", "added"),
    [
        (["01", "10", "NULL"], ["1", "10", "", "2"], {"02"}),
        (["1.0", "1.0E20"], ["1", "1e20", "3", "", "inf"], {"3.0", NULL, "Infinity"}),
        (["1", "2.5"], ["1.0", "3"], {"3"}),
        (["1.50"], ["1.50", "2"], {"2.00"}),
        (["True"], ["true", "false"], {"False"}),
        (["2024-01-05"], ["2024-01-05", "2024-02-01"], {"2024-02-01"}),
        (["2024-01-05 01%3A02%3A03"], [str(MOMENT), "2024-01-06 00:00:00.5"],
         {"2024-01-06 00%3A00%3A00.5"}),
        (["2024-01-05%2001%3A02%3A03.000000"], [str(MOMENT), "2024-01-06 00:00:00"],
         {"2024-01-06%2000%3A00%3A00.000000"}),
        (["2024-01-05 06:32:03+05:30"], [f"{MOMENT}Z", "2024-01-06 00:00:00Z"],
         {"2024-01-06 05:30:00+05:30"}),
        (["a b", "é"], ["a b", "é", "ü ü/"], {"ü ü%2F"}),
        (["a%20%C3%A9"], ["a é", "ü ü"], {"%C3%BC%20%C3%BC"}),
    ],
)  # fmt: skip
def test_new_rows_keep_to_the_folders_spelling(root, tree, existing, cells, added):
    partitioned(root, *existing)
    before = tree.rows("t")
    tree.append("t", "v,k\n" + "".join(f"9,{cell}\n" for cell in cells))
    assert folders(root) == {*existing, *added}
    assert tree.rows("t").slice(0, len(before)) == before
    assert len(ds.dataset(root / "t", partitioning="hive").to_table()) == len(before) + len(cells)


def test_a_new_folder_is_made_within_the_one_that_exists(root, tree):
    write(root / "t/the day=2024-01-05/hour=01/0.parquet", {"v": [0]})
    tree.append("t", "v,the day,hour\n1,2024-01-05,2\n2,2024-01-06,1\n")
    assert {str(part.parent.relative_to(root / "t")) for part in root.glob("t/*/*/part-*")} == {
        "the day=2024-01-05/hour=02",
        "the day=2024-01-06/hour=01",
    }


def test_a_value_that_would_be_read_back_as_another_is_refused(root, tree):
    partitioned(root, NULL)
    with pytest.raises(MisfitError, match="'007' became '7'"):
        tree.append("t", "v,k\n1,007\n")
    assert folders(root) == {NULL}


@pytest.mark.parametrize(
    ("existing", "text", "changed"),
    [
        (["3.8", "3.9"], "3.10", "3.1"),
        (["3.10", "3.11"], "3.1", "3.10"),
        (["12"], "007", "7"),
        (["01", "12"], "007", "07"),
        (["12"], "+49", "49"),
    ],
)
def test_an_id_or_a_version_does_not_become_a_number(root, tree, existing, text, changed):
    partitioned(root, *existing)
    for rows, name in (
        (f'v,k\n3,"{text}"\n', "a.csv"),
        (f'{{"v": 3, "k": "{text}"}}', "a.jsonl"),
        ({"v": [3], "k": [text]}, "a.parquet"),
    ):
        with pytest.raises(MisfitError) as refusal:
            tree.append("t", rows, name=name)
        assert f"'{text}' would become {changed}," in str(refusal.value)
    assert folders(root) == set(existing)


def test_what_pandas_noted_says_whether_a_value_is_text(root, tree):
    frame = pd.DataFrame({"v": [0], "k": ["12"], "dose": [2.5]})
    frame.to_parquet(root / "t", partition_cols=["k", "dose"])
    tree.append("t", {"v": [1], "k": [13], "dose": [2.5]})
    tree.append("t", "v,k,dose\n2,007,2.50\n3,A7,2.50\n4,12,2.50\n")
    rows = tree.rows("t").sort_by("v").to_pydict()
    assert (rows["k"], rows["dose"]) == (["12", "13", "007", "A7", "12"], [2.5] * 5)


def test_a_partition_takes_rows_that_say_they_belong_to_it(root, tree):
    write(root / "t/k=b/month=01/0.parquet", {"v": [0]})
    folder = "t/k=b/month=01"
    tree.append(folder, "v,k,month\n1,b,1\n")
    tree.append(folder, {"v": [2], "k": ["b"]})
    tree.append(folder, '{"v": 3}', name="a.jsonl")
    tree.append("t/k=b", '{"v": 4, "k": "b", "month": 1}', name="a.jsonl")
    for rows in ("v,k\n5,a\n", "v,k\n5,\n", {"v": [5], "month": [2]}):
        with pytest.raises(MisfitError, match="append to the whole table"):
            tree.append(folder, rows)
    assert tree.rows("t").to_pylist() == [{"v": v, "k": "b", "month": 1} for v in range(5)]
    assert {tuple(pq.read_schema(part).names) for part in (root / folder).iterdir()} == {("v",)}
    write(root / "held/k=b/0.parquet", {"k": ["b"]})
    with pytest.raises(MisfitError, match="this folder is k=b"):
        tree.append("held/k=b", "k\na\n")


@pytest.mark.parametrize(
    "names",
    [
        [f"part.{n}.parquet" for n in range(12)],
        [f"{n:08x}.parquet" for n in range(8, 18)],
        ["chunk-2-9.parquet", "chunk-2-10.parquet", "chunk-10-1.parquet"],
        ["10aa6ff0ffff-0.parquet", "9faa6ff0ffff-2.parquet", "9faa6ff0ffff-10.parquet"],
        ["99999999.parquet", "100000000.parquet"],
        [f"k={k}/0.parquet" for k in ("-10", "-2", "1e-07", "1.25", "1.5", "10", "1e%2B20", NULL)],
        ["k=a/j=2/0.parquet", "k=a/j=10/0.parquet", "k=a-1/j=1/0.parquet"],
    ],
)
def test_parts_come_in_natural_order(root, tree, names):
    for number, name in enumerate(names):
        write(root / "t" / name, {"v": [number]})
    assert tree.column("t") == list(range(len(names)))


def test_appended_rows_come_last_whatever_their_partition_or_the_clocks(root, tree):
    pq.write_to_dataset(pa.table({"v": [0, 1], "k": ["a", "z"]}), root / "t", ["k"])
    write(root / "t/k=z/zz.parquet", {"v": [2]})
    write(root / f"t/k=z/part-at-20200101T000000000000000-{'f' * 16}.parquet", {"v": [3]})
    write(root / f"t/k=a/part-at-29990101T000000000000000-{'0' * 16}.parquet", {"v": [4]})
    for number, key in enumerate("zab", 5):
        tree.append("t", f"v,k\n{number},{key}\n")
    assert tree.column("t") == list(range(8))
