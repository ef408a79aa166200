"""Table views against a model in plain Python: a list of row groups, each a list of dicts."""

import datetime
import hashlib
import itertools
import json
import operator
import random
import re
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from fsmount.store.drivers.parquet import row_groups
from fsmount.store.errors import ViewError
from tests.support.needs import IS_LONG
from tests.support.tables import write
from tests.support.unmounted import Tree

CHAINS = 3000 if IS_LONG else 60


def splitmix64(state):
    while True:
        z = state = (state + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        yield z ^ z >> 31


def permuted(items, state):
    return [item for _, item in sorted(zip(splitmix64(state), items, strict=False))]


def flat(groups):
    return [row for group in groups for row in group]


def regrouped(rows, like):
    rows = iter(rows)
    return [list(itertools.islice(rows, len(group))) for group in like]


def shuffle(groups, seed):
    states = splitmix64(seed)
    groups = permuted([group for group in groups if group], next(states))
    runs = [flat(groups[at : at + 8]) for at in range(0, len(groups), 8)]
    return regrouped(flat(permuted(run, next(states)) for run in runs), groups)


def keep(groups, test):
    numbers = itertools.count()
    return [[row for row in group if test(next(numbers), row)] for group in groups]


def in_split(value, low, high):
    bucket = int(hashlib.md5(str(value).encode()).hexdigest(), 16) % sys.maxsize
    return low / 100 * (sys.maxsize - 1) <= bucket < high / 100 * (sys.maxsize - 1)


def ngrams(groups, length, gap, disjoint):
    rows, windows, free = flat(groups), {}, 0
    for first in range(len(rows) - length + 1):
        window = rows[first : first + length]
        times = [row["time"] for row in window]
        if None in times or (disjoint and first < free):
            continue
        if all(0 <= later - earlier <= gap for earlier, later in itertools.pairwise(times)):
            windows[first] = {name: [row[name] for row in window] for name in window[0]}
            free = first + length
    return [
        list(filter(None, group)) for group in regrouped(map(windows.get, range(len(rows))), groups)
    ]


def random_view(dice, groups, names):
    """A view's name, and the groups and column names that it should give."""
    count = len(flat(groups))
    name = dice.choice(names)
    is_single = all(type(row[name]) is not list for row in flat(groups)) and count
    values = [row[name] for row in flat(groups) if row[name] is not None]
    match dice.choice(
        ["cols", "rows", "where", "in", "null", "split", "shuffle", "shard", "ngram"]
    ):
        case "cols" if len(names) > 1:
            kept = dice.sample(names, len(names) - 1)
            view = "cols_" + "+".join(kept)
            if dice.random() < 0.5:
                view, kept = f"drop_{name}", [other for other in names if other != name]
            return view, [[{n: row[n] for n in kept} for row in group] for group in groups], kept
        case "rows" if count:
            start, stop = sorted(dice.sample(range(count + 1), 2))
            wanted = range(start, stop, dice.choice([1, 1, 3]))
            view = f"rows_{start}-{stop}_step{wanted.step}"
            return view, keep(groups, lambda at, _: at in wanted), names
        case "where" if is_single and values:
            test, value = dice.choice(["eq", "ne", "lt", "le", "gt", "ge"]), dice.choice(values)
            holds = getattr(operator, test)
            found = keep(groups, lambda _, row: row[name] is not None and holds(row[name], value))
            return f"where_{name}_{test}_{value}", found, names
        case "in" if is_single and values:
            some = dice.choices(values, k=5)
            view = f"where_{name}_in_{'+'.join(map(str, some))}"
            return view, keep(groups, lambda _, row: row[name] in some), names
        case "null":
            return (
                f"where_{name}_notnull",
                keep(groups, lambda _, row: row[name] is not None),
                names,
            )
        case "split" if is_single:
            low, high = dice.choice([(0, 80), (12.5, 100)])
            found = keep(groups, lambda _, row: in_split(row[name], low, high))
            return f"split_{name}_{low}-{high}", found, names
        case "shard":
            shards, even = dice.randint(1, 4), dice.choice(["", "_even"])
            index = dice.randrange(shards)
            wanted = np.array_split(range(count - count % shards if even else count), shards)[index]
            return f"shard_{index}of{shards}{even}", keep(groups, lambda at, _: at in wanted), names
        case "ngram" if is_single and "time" in names:
            length, gap, disjoint = dice.randint(1, 5), dice.choice([2, 999]), dice.random() < 0.5
            view = f"ngram_{length}_time{'_gap2' * (gap == 2)}{'_disjoint' * disjoint}"
            return view, ngrams(groups, length, gap, disjoint), names
    seed = dice.randrange(2**63)
    return f"shuffle_{seed}", shuffle(groups, seed), names


def write_groups(folder):
    dice, groups, time = random.Random(0), [], 0
    for part, (count, group_size) in enumerate([(70, 9), (0, 1), (25, 2), (60, 60)]):
        rows = []
        for _ in range(count):
            time += dice.choice([0, 1, 1, 2, 3])
            rows.append(
                {
                    "time": None if dice.random() < 0.03 else time,
                    "x": dice.choice([None, -1.5, 0.25, 7.5]),
                    "x_eq": dice.choice([None, "a", "b_c", "Z", "é"]),
                    "part": part,
                }
            )
        schema = pa.schema({"time": "int64", "x": "double", "x_eq": "string"})
        path = folder / f"part={part}/0.parquet"
        write(path, pa.Table.from_pylist(rows, schema), row_group_size=group_size)
        groups += [rows[at : at + group_size] for at in range(0, count, group_size)]
    return groups


@pytest.mark.parametrize("how", ["whole row groups", "blocks", "streamed blocks"])
def test_random_chains_of_views(tmp_path, engine, monkeypatch, how):
    if how != "whole row groups":
        monkeypatch.setattr(row_groups, "MOST_BLOCK_ROWS", 7)
    if how == "streamed blocks":
        monkeypatch.setattr(row_groups, "_SHARE_OF_MEMORY_DECODED_WHOLE", 2**60)
    stored, tree, dice = write_groups(tmp_path), Tree(tmp_path, engine), random.Random(how)
    for _ in range(CHAINS // 3):
        path, groups, names = "", stored, list(stored[0][0])
        for _ in range(dice.randint(1, 4)):
            view, groups, names = random_view(dice, groups, names)
            path += f"{view}/"
        found = map(json.loads, tree.read(f"{path}data.jsonl").splitlines())
        assert [list(row.items()) for row in found] == [list(r.items()) for r in flat(groups)], path
        if "part" in names and flat(groups):
            assert tree.load(f"{path}columns/part").tolist() == [r["part"] for r in flat(groups)]


@pytest.fixture
def tree(tmp_path, engine):
    def make(columns, **settings):
        write(tmp_path / "t.parquet", columns, **settings)
        return Tree(tmp_path / "t.parquet", engine)

    return make


def column(tree, view, name="n"):
    return pa.ipc.open_file(tree.read(f"{view}/data.arrow")).read_all()[name].to_pylist()


def test_the_shuffle_gives_the_vectors_in_the_manual(tree):
    assert next(splitmix64(1234567)) == 6457827717110365317  # the generator's published output
    manual = (Path(__file__).parents[2] / "docs/tables.md").read_text()
    vectors = re.findall(r"^\| `(shuffle_\d+)` \| ([\d ]+) \|$", manual, re.MULTILINE)
    table = tree({"n": range(20)}, row_group_size=2)
    assert len(vectors) == 3
    for view, order in vectors:
        assert column(table, view) == list(map(int, order.split()))


def test_the_windows_that_petastorm_documents_cross_row_groups(tree):
    table = tree({"n": [0, 3, 8, 10, 11, 20, 30], "m": range(7)}, row_group_size=1)
    assert column(table, "ngram_2_n_gap4") == [[0, 3], [8, 10], [10, 11]]
    assert column(table, "ngram_3_m_disjoint", "m") == [[0, 1, 2], [3, 4, 5]]
    assert table.load("ngram_2_n_gap4/columns/m").tolist() == [[0, 1], [2, 3], [3, 4]]


def test_values_are_read_in_the_type_of_their_column(tree):
    start = datetime.datetime(2017, 1, 16, 1, 2, 3)
    moments = [start + datetime.timedelta(days=n, seconds=n) for n in range(4)]
    columns = {
        "n": range(4),
        "big": pa.array([0, 2**63, 2**64 - 2, 2**64 - 1], pa.uint64()),
        "f": pa.array([0.1, np.nan, -0.0, None], pa.float32()),
        "ok": [True, False, None, True],
        "at": pa.array(moments, pa.timestamp("ms", "Asia/Tokyo")),
        "day": [moment.date() for moment in moments],
        "cost": pa.array(["-1.50", "0.10", "2.00", None]).cast(pa.decimal128(5, 2)),
        "a+b c": ["x/y", "1+1", "", "007"],
        "key": pa.array([bytes([n]) * 16 for n in range(4)], pa.uuid()),
    }
    table = tree(columns, row_group_size=1)
    cases = {
        "big_gt_18446744073709551614": [3],
        "f_eq_0.1": [0],
        "f_ne_0": [0, 1],
        "f_ge_0": [0, 2],
        "f_null": [3],
        "ok_eq_true": [0, 3],
        "at_ge_20170117T010204": [1, 2, 3],
        "at_lt_20170117": [0],
        "day_in_20170116+2017-01-19": [0, 3],
        "cost_le_0.1": [0, 1],
        "a%2Bb%20c_in_x%2Fy+1%2B1": [0, 1],
        "a+b c_eq_": [2],
        "a+b c_eq_7": [],
        "key_eq_02020202-0202-0202-0202-020202020202": [2],
    }
    assert {name: column(table, f"where_{name}") for name in cases} == cases
    assert column(table, "ngram_4_at_gap86401") == [[0, 1, 2, 3]]
    assert column(table, "ngram_4_at_gap86400") == []


@pytest.mark.parametrize(
    ("view", "reason"),
    [
        ("cols_n+nope", "no column 'nope'; the columns are n, s"),
        ("cols_n+n", "named twice"),
        ("drop_n+s", "no column would be left"),
        ("where_n_eq_1.5", "'1.5' is not a value of type int8"),
        ("where_n_eq_300", "'300' is not a value of type int8"),
        ("where_n_is_1", "one of eq, ne"),
        ("rows_0-4", "3"),
        ("rows_x", "not a range of rows"),
        ("split_n_80-20", "within 0-100"),
        ("shard_8of8", "count from 0"),
        ("shard_0of0", "no shard 0 of 0"),
        ("shuffle_-1", "whole number"),
        ("ngram_2_s", "not numbers or times"),
        ("ngram_0_n", "1 to 1024 rows"),
        ("sort_n", "views start with cols_"),
    ],
)
def test_a_bad_view_says_why(tree, view, reason):
    with pytest.raises(ViewError, match=re.escape(reason)):
        tree({"n": pa.array([1, 2, 3], pa.int8()), "s": list("abc")}).node(view)
