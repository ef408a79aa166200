"""What pandas, DuckDB and Spark meant by a column, in files, views, copies and appends."""

import datetime as dt
import decimal
import io
import json
import tarfile
import uuid

import cftime
import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import fsmount
from tests.support.needs import IS_LONG
from tests.support.tables import info, read_arrow, read_csv, read_jsonl, why_absent, write

FREQUENCIES = ["Y", "Y-JUN", "Q", "Q-MAR", "M", "3M", "W", "W-WED", "D", "B", "h", "min", "s", "ns"]
SHAPES = [
    "POINT (1.5 -2)",
    "POINT EMPTY",
    "LINESTRING Z (0 0 1, 1 1 2)",
    "POLYGON ((0 0, 1 0, 1 1, 0 0), (0.5 0.25, 0.75 0.25, 0.75 0.5, 0.5 0.25))",
    "MULTIPOLYGON Z (((0 0 5, 1 0 5, 1 1 5, 0 0 5)))",
    "GEOMETRYCOLLECTION (POINT (1 2), MULTILINESTRING ((0 0, 1 1), (2 2, 3 3)))",
]
LEGACY = {"org.apache.spark.version": "3.5.0", "org.apache.spark.legacyDateTime": ""}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("logical")
    (root / "notes.txt").touch()
    return root


@pytest.fixture(scope="module")
def mounted(module_mount, source):
    return module_mount(source, "writable", "ttl=0")


@pytest.fixture
def stored(source):
    (folder := source / uuid.uuid4().hex).mkdir()
    return folder


@pytest.fixture
def shown(stored, mounted):
    return mounted / stored.name


@pytest.fixture(scope="module")
def sql():
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    with duckdb.connect(config=offline) as connection:
        yield lambda query: connection.execute(query).fetchall()


def column(folder, name):
    header, *rows = read_csv(folder / "data.csv")
    return [row[header.index(name)] for row in rows]


def append_own_csv(shown):
    (shown / "append/again.csv").write_bytes((shown / "data.csv").read_bytes())


def write_noted(path, columns, notes, **settings):
    pq.write_table(pa.table(columns).replace_schema_metadata(notes), path, **settings)


@pytest.mark.filterwarnings("ignore:Period.*B")
def test_periods_are_named_as_pandas_names_them(stored, shown):
    counts = np.random.default_rng(0).integers(-200, 200, 2000 if IS_LONG else 30).tolist()
    periods = {
        f: pd.PeriodIndex.from_ordinals([*counts, pd.NaT.value], freq=f) for f in FREQUENCIES
    }
    pd.DataFrame(periods).assign(n=1).to_parquet(stored / "part-0.parquet")
    starts = fsmount.open(stored)[:]
    for name, values in periods.items():
        assert column(shown, name) == [*map(str, values[:-1]), ""], name
        expected = values.to_timestamp(how="start").to_numpy()
        np.testing.assert_array_equal(starts[name], expected)
        np.testing.assert_array_equal(np.load(shown / "columns" / name / "data.npy"), expected)
    append_own_csv(shown)
    twice = pd.concat([pd.DataFrame(periods).assign(n=1)] * 2, ignore_index=True)
    pd.testing.assert_frame_equal(pd.read_parquet(stored), twice)


def test_periods_serve_in_views_and_labels(stored, shown):
    months = pd.period_range("2023-11", periods=4, freq="M")
    frame = pd.DataFrame({"when": months, "q": months.asfreq("Q"), "v": range(4)})
    frame.to_parquet(stored / "part-0.parquet", row_group_size=1)
    assert column(shown / "where_when_ge_2024-01", "v") == ["2", "3"]
    assert column(shown / "where_when_lt_202312", "v") == ["0"]
    assert column(shown / "where_q_eq_2023Q4", "when") == ["2023-11", "2023-12"]
    assert "period[M]" in why_absent(shown / "where_when_eq_20240115")
    assert sorted(p.name for p in (shown / "columns/v/by_q").iterdir()) == ["2023Q4", "2024Q1"]
    assert read_jsonl(shown / "ngram_2_v")[0]["when"] == ["2023-11", "2023-12"]
    assert info(shown)["schema"][0]["type"] == "period[M]"


def every_pandas_type():
    sizes = pd.CategoricalDtype(["small", "medium", "unused", "large"], ordered=True)
    days = pd.date_range("2024-03-30", periods=4, tz="Europe/Paris", unit="us")
    columns = {
        "month": pd.period_range("2024-01", periods=3, freq="M"),
        "bin": pd.IntervalIndex.from_tuples([(0, 1.5), None, (1.5, np.inf)], closed="left"),
        "stay": pd.IntervalIndex.from_breaks(days.tz_localize(None)),
        "size": pd.Categorical(["large", None, "small"], dtype=sizes),
        "wait": pd.to_timedelta(["3 days 04:05:06.5", "-1h", "1ns"]),
        "at": days[:3],
        "count": pd.array([1, None, 2**60], "Int64"),
    }
    return pd.DataFrame(columns, pd.RangeIndex(2020, 2026, 2, name="year"))


def test_a_frame_comes_back_from_arrow_a_copy_and_python(stored, shown, tmp_path):
    (frame := every_pandas_type()).to_parquet(stored / "part-0.parquet", row_group_size=2)
    for view, expected in {"rows_0-3": frame, "rows_1-3/drop_month": frame.iloc[1:, 1:]}.items():
        table, copy = fsmount.open(stored).view(view), tmp_path / str(len(expected))
        fsmount.copy(table, copy, format="parquet", shards=(1,))
        arrow = pd.read_feather(shown / view / "data.arrow")
        for found in (arrow, pd.read_parquet(copy), table.to_arrow().to_pandas()):
            pd.testing.assert_frame_equal(found, expected, check_index_type=False)
    assert list(pd.read_feather(shown / "cols_count/data.arrow").index) == [0, 1, 2]
    assert len(read_arrow(shown / "where_year_lt_0")) == 0


def test_a_frame_is_spelled_as_pandas_does_and_appends_back(stored, shown):
    (frame := every_pandas_type()).to_parquet(stored / "part-0.parquet", index=True)
    assert read_csv(shown / "data.csv")[0] == [*frame.columns, "year"]
    assert column(shown, "bin") == ["[0, 1.5)", "", "[1.5, inf)"]
    assert column(shown, "wait") == list(map(str, frame["wait"]))
    assert column(shown / "where_wait_gt_90min", "year") == ["2020"]
    append_own_csv(shown)
    frame.to_parquet(file := io.BytesIO())
    (shown / "append/typed.parquet").write_bytes(file.getvalue())
    found = pd.read_feather(shown / "data.arrow")
    pd.testing.assert_frame_equal(found, pd.concat([frame] * 3), check_index_type=False)
    for part in stored.glob("*.parquet"):
        pd.testing.assert_frame_equal(pd.read_parquet(part), frame, check_index_type=False)


def test_types_that_only_the_notes_of_pandas_give(stored, shown):
    """fastparquet stores a timedelta as a time of day."""
    notes = {"index_columns": [], "columns": [{"name": "wait", "numpy_type": "timedelta64[us]"}]}
    waits = pa.array([90_000 * 10**6]).view(pa.time64("us"))
    write_noted(stored / "part-0.parquet", {"wait": waits}, {"pandas": json.dumps(notes)})
    pq.write_table(pa.table({"wait": waits}), stored / "part-1.parquet")
    append_own_csv(shown)
    assert column(shown, "wait") == ["1 days 01:00:00"] * 4
    assert {pq.read_schema(part).types[0] for part in stored.glob("*.parquet")} == {waits.type}


@pytest.mark.parametrize(
    ("indexes", "name"),
    [
        ([pd.RangeIndex(3), pd.RangeIndex(2)], None),
        ([pd.RangeIndex(3), pd.RangeIndex(3, 5)], None),
        ([pd.RangeIndex(10, 0, -4)], "__index_level_0__"),
        ([pd.RangeIndex(3), pd.Index([9, 4, 7]), pd.RangeIndex(6, 8)], "__index_level_0__"),
        ([pd.RangeIndex(3, name="k"), pd.RangeIndex(3, name="k"), pd.RangeIndex(0, name="k")], "k"),
        ([pd.RangeIndex(5, 8, name="k"), pd.Index([1, 9, 2], name="k")], "k"),
        ([pd.RangeIndex(5, 8, name="v")], "__index_level_0__"),
    ],
)
def test_each_part_has_its_own_range_index(stored, shown, indexes, name):
    for number, index in enumerate(indexes):
        frame = pd.DataFrame({"v": np.arange(len(index))}, index)
        frame.to_parquet(stored / f"part-{number}.parquet", row_group_size=2)
    assert set(read_csv(shown / "data.csv")[0]) - {"v"} == {name} - {None}
    if name:
        labels = [label for index in indexes for label in index]
        assert np.load(shown / "columns" / name / "data.npy").tolist() == labels
        assert column(shown / f"where_{name}_ge_2", name) == [str(n) for n in labels if n >= 2]


def test_ranges_among_the_levels_of_a_multiindex(stored, shown):
    frame = pd.DataFrame({"v": [7, 8], "k": ["a", "b"]}).set_index("k", append=True)
    frame = frame.set_index(pd.RangeIndex(5, 7, name="n"), append=True)
    frame.to_parquet(stored / "part-0.parquet")
    assert column(shown, "n") == ["5", "6"]
    pd.testing.assert_frame_equal(pd.read_feather(shown / "data.arrow"), frame)


def test_the_index_of_a_frame_that_was_cut_into_parts(stored, shown):
    frame = pd.DataFrame({"v": range(5), "k": list("ababa")}, pd.RangeIndex(7, 12, name="n"))
    limits = {"max_rows_per_file": 2, "max_rows_per_group": 2}
    pyarrow.dataset.write_dataset(pa.table(frame), stored / "cut", format="parquet", **limits)
    assert column(shown / "cut", "n") == [str(n) for n in pd.read_parquet(stored / "cut").index]
    frame.to_parquet(stored / "regrouped", partition_cols=["k"])
    assert read_csv(shown / "regrouped/data.csv")[0] == ["v", "k"]
    assert "index 'n' is not shown" in info(shown / "regrouped")["notes"][0]


def test_intervals_are_as_duckdb_has_them(stored, shown, sql, tmp_path):
    spans = ["3 days", "14 months 1 day 25:00:00.5", "0 days", "1 month", "29 days 00:00:01"]
    rows = ", ".join(f"({n}, '{span}'::interval)" for n, span in enumerate(spans))
    query = f"select n, i, [i, null] l, {{'a': i}} s from (values {rows}, (9, null)) t(n, i)"
    sql(f"copy ({query}) to '{stored}/part-0.parquet'")
    texts = [text for (text,) in sql(f"select i::varchar from ({query})")]
    assert [row["i"] for row in read_jsonl(shown)] == texts
    assert read_jsonl(shown)[0] == {
        "n": 0,
        "i": "3 days",
        "l": ["3 days", None],
        "s": {"a": "3 days"},
    }
    assert column(shown / "where_i_ge_30days", "n") == ["1", "3"]
    assert read_arrow(shown)["l"][1].as_py() == [(14, 1, 90_000_500 * 10**6), None]
    row = fsmount.open(stored)[0]
    assert row["i"] == row["l"][0] == row["s"]["a"] == pa.MonthDayNano((0, 3, 0))
    fsmount.copy(fsmount.open(stored), tmp_path / "copy", format="parquet")
    assert sql(f"from '{tmp_path}/copy/*.parquet'") == sql(query)
    arrow = (shown / "data.arrow").read_bytes()
    append_own_csv(shown)
    (shown / "append/typed.arrow").write_bytes(arrow)
    assert sql(f"from '{stored}/*.parquet'") == 3 * sql(query)


def test_other_types_of_parquet_survive_a_copy_and_an_append(stored, shown, sql, tmp_path):
    query = f"""select '{uuid.UUID(int=7)}'::uuid u, e'{{"a":\\n [1.10]}}'::json j,
        'b'::enum('b') e, '1.50'::decimal(30, 2) d, time '01:02:03.5' t, [u] us,
        {{'j': j, 'd': d}} s"""
    sql(f"copy ({query}) to '{stored}/part-0.parquet'")
    (row,) = read_jsonl(shown, parse_float=decimal.Decimal)
    assert row["j"] == {"a": [decimal.Decimal("1.10")]}
    assert (row["us"], row["t"]) == ([str(uuid.UUID(int=7))], "01:02:03.500000")
    assert json.loads((shown / "columns/j/cells/0000.json").read_text()) == {"a": [1.1]}
    fsmount.copy(fsmount.open(stored), tmp_path / "copy", format="parquet")
    append_own_csv(shown)
    for part in [*stored.glob("*.parquet"), *tmp_path.glob("copy/*.parquet")]:
        assert sql(f"select *, typeof(columns(*)) from '{part}'") == sql(
            f"select *, typeof(columns(*)) from '{stored}/part-0.parquet'"
        )


@pytest.mark.parametrize("version", ["V1", "V2", "NONE"])
def test_geometry_is_well_known_text(stored, shown, sql, tmp_path, version):
    rows = ", ".join(f"('{shape}'::geometry)" for shape in SHAPES)
    options = f"(geoparquet_version {version})"
    sql(f"copy (from (values {rows}) t(g)) to '{stored}/part-0.parquet' {options}")
    assert column(shown, "g") == SHAPES
    assert read_arrow(shown).field("g").metadata[b"ARROW:extension:name"] == b"geoarrow.wkb"
    fsmount.copy(fsmount.open(stored), tmp_path / "copy", format="parquet")
    append_own_csv(shown)
    assert column(shown, "g") == 2 * SHAPES
    for part in [*stored.glob("*.parquet"), *tmp_path.glob("copy/*.parquet")]:
        assert sql(f"select st_astext(g) from '{part}'") == [(shape,) for shape in SHAPES]


def test_variants_are_json_however_each_part_shreds_them(stored, shown, sql, tmp_path):
    cells = [
        "{'a': 1, 'b': [1.5::double, null], 'c': {'d': 'é'}}",
        "{'a': 'x', 'e': 1.50::decimal(5, 2)}",
        "[date '2024-01-02']",
        "range(300)",
        "true",
    ]
    for number, some in enumerate((cells[:2], cells[2:4], cells[4:])):
        rows = ", ".join(f"(({cell})::variant)" for cell in some)
        sql(f"copy (from (values {rows}) t(v)) to '{stored}/part-{number}.parquet'")
    expected = [json.loads(text) for (text,) in sql(f"select v::json from '{stored}/*.parquet'")]
    assert [row["v"] for row in read_jsonl(shown)] == expected
    assert [json.loads(row["v"]) for row in fsmount.open(stored)] == expected
    fsmount.copy(fsmount.open(stored), tmp_path / "copy", format="parquet")
    assert sql(f"from '{tmp_path}/copy/*.parquet'") == sql(f"from '{stored}/*.parquet'")
    arrow = (shown / "data.arrow").read_bytes()
    append_own_csv(shown)
    (shown / "append/typed.arrow").write_bytes(arrow)
    found = sql(f"select v::json from '{stored}/*.parquet'")
    assert [json.loads(text) for (text,) in found] == 3 * expected


def hybrid_days(*date):
    return int(cftime.date2num(cftime.DatetimeGregorian(*date), "days since 1970-01-01"))


def test_dates_in_the_old_calendar_of_spark(stored, shown, tmp_path):
    random = np.random.default_rng(0)
    dates = [(1, 1, 1), (1000, 2, 28), (1000, 3, 1), (1582, 10, 4), (1582, 10, 15), (2020, 1, 1)]
    dates += random.integers(1, [1582, 13, 29], (5000 if IS_LONG else 20, 3)).tolist()
    days = pa.array([hybrid_days(*date) for date in dates], pa.date32())
    nested = pa.StructArray.from_arrays([days, days.cast(pa.int32())], ["day", "number"])
    write_noted(stored / "part-0.parquet", {"d": days, "s": nested}, LEGACY, row_group_size=1)
    expected = [dt.date(*date).isoformat() for date in dates]
    assert column(shown, "d") == expected
    assert read_jsonl(shown)[0]["s"] == {"day": "0001-01-01", "number": -719164}
    for text in expected[:6]:
        assert column(shown / f"where_d_eq_{text}", "d") == [text] * expected.count(text)
    fsmount.copy(fsmount.open(stored), tmp_path / "copy", format="parquet")
    assert [str(row["d"]) for row in fsmount.open(tmp_path / "copy")] == expected
    assert not any(b"spark" in key for key in read_arrow(shown).schema.metadata or {})
    (shown / "append/old.parquet").write_bytes((stored / "part-0.parquet").read_bytes())
    assert column(shown, "d") == 2 * expected


@pytest.mark.parametrize(
    ("notes", "is_int96", "expected"),
    [
        (LEGACY, False, "1001-01-01 09:02:03"),
        (LEGACY, True, "1001-01-07 09:02:03"),
        ({"org.apache.spark.version": "3.5.0"}, False, "1001-01-07 09:02:03"),
        ({"org.apache.spark.version": "2.4.6"}, False, "1001-01-01 09:02:03"),
        ({"org.apache.spark.version": "3.0.1"}, True, "1001-01-01 09:02:03"),
        (LEGACY | {"org.apache.spark.legacyINT96": ""}, True, "1001-01-01 09:02:03"),
        # 01:02:03 there, which was 7:52:58 behind Greenwich until 1883.
        (
            LEGACY | {"org.apache.spark.timeZone": "America/Los_Angeles"},
            False,
            "1001-01-01 08:55:01",
        ),
    ],
)
def test_times_in_the_old_calendar_of_spark(stored, shown, notes, is_int96, expected):
    seconds = [hybrid_days(1001, 1, 1) * 86_400 + 9 * 3600 + 123, None, 0]
    times = pa.array(seconds, pa.timestamp("s", "UTC")).cast(pa.timestamp("us", "UTC"))
    settings = {"use_deprecated_int96_timestamps": is_int96, "row_group_size": 1}
    write_noted(stored / "part-0.parquet", {"t": times}, notes, **settings)
    assert [text[:19] for text in column(shown, "t")] == [expected, "", "1970-01-01 00:00:00"]
    assert len(column(shown / f"where_t_eq_{expected.replace(' ', 'T')}", "t")) == 1


def keys_in(folder):
    with tarfile.open(folder / "data.tar") as archive:
        return {m.name.rsplit(".", 2)[0]: int(archive.extractfile(m).read()) for m in archive}


def test_a_row_has_one_webdataset_key_in_every_view(stored, shown):
    pq.write_table(pa.table({"n": range(40)}), stored / "part-0.parquet", row_group_size=7)
    everything = keys_in(shown)
    assert everything == {f"{n:04}": n for n in range(40)}
    for views in (
        [f"shard_{n}of3" for n in range(3)],
        [f"shuffle_1/shard_{n}of2" for n in range(2)],
        ["split_n_0-70/shuffle_2", "split_n_70-100"],
        ["where_n_lt_9", "rows_9-40_step2", "where_n_ge_9/rows_1-31_step2"],
    ):
        pairs = [pair for view in views for pair in keys_in(shown / view).items()]
        assert sorted(pairs) == sorted(everything.items())


def test_partitions_and_parts_share_no_webdataset_key(stored, shown):
    parts = ["k=a/part-0.parquet", "k=a/part-1.parquet", f"k={'b' * 99}/part-0.parquet"]
    for number, part in enumerate(parts):
        write(stored / part, {"n": [number]})
    assert keys_in(shown / "k=a/cols_n") == {"k=a/0000": 0, "k=a/0001": 1}
    keys = [key for part in parts for key in keys_in(shown / part / "cols_n")]
    assert (keys[1], len(set(keys))) == ("k=a/part-1/0000", 3)


def test_a_row_group_too_large_to_decode_whole(tmp_path):
    count = 300_000
    months = pd.PeriodIndex.from_ordinals(np.arange(count) % 999, freq="M")
    frame = pd.DataFrame({"when": months, "x": np.arange(count) / 2}, pd.RangeIndex(5, count + 5))
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=count)
    found = fsmount.open(tmp_path / "t.parquet", memory="64M").to_arrow().to_pandas()
    pd.testing.assert_frame_equal(found, frame, check_index_type=False)
