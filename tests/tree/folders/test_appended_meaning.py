"""Appended rows mean what they meant to their writer, and the table's own reader agrees."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import fsmount
from fsmount.store.writing.tables.fitting import MisfitError
from tests.support.folders import offline_duckdb
from tests.support.tables import write


def classes(*names):
    return {"names": names, "_type": "ClassLabel"}


def labelled(values, feature):
    notes = {"huggingface": json.dumps({"info": {"features": {"v": feature}}})}
    return pa.table({"v": values}, metadata=notes)


def stored(root, frame, **settings):
    (root / "t").mkdir()
    frame.to_parquet(root / "t/0.parquet", **settings)


def test_classes_are_matched_by_name(root, tree):
    write(root / "t/0.parquet", labelled([0], classes("cat", "dog", "NA")))
    tree.append("t", labelled([0, 2, -1, None], classes("dog", "emu", "cat")))
    tree.append("t", {"v": ["dog", None]})
    tree.append("t", {"v": [2, -1]})
    tree.append("t", "v\ndog\nNA\n0.0\n-1\nnull\n")
    tree.append("t", '{"v": "dog"}\n{"v": 0}', name="a.jsonl")
    tree.append("t", pd.DataFrame({"v": ["dog", 0]}).to_excel, name="a.xlsx")
    assert tree.column("t") == [0, 1, 0, -1, None, 1, None, 2, -1, 1, 2, 0, -1, None, 1, 0, 1, 0]
    for rows in ("v\n3\n", "v\nemu\n", {"v": [-2]}, {"v": [3]}, labelled([0], classes("emu"))):
        with pytest.raises(MisfitError, match="is not one of its 3 classes"):
            tree.append("t", rows)


@pytest.mark.parametrize(
    ("feature", "cell"),
    [
        (lambda label: {"feature": label, "_type": "List"}, lambda v: [v]),
        (lambda label: [{"n": {}, "tag": label}], lambda v: [{"n": 9, "tag": v}]),
        (lambda label: {"feature": {"tag": label}, "_type": "Sequence"}, lambda v: {"tag": [v]}),
    ],
)
def test_classes_inside_lists_and_structs(root, tree, feature, cell):
    write(root / "t/0.parquet", labelled([cell(0)], feature(classes("cat", "dog"))))
    tree.append("t", labelled([cell(0)], feature(classes("dog"))))
    tree.append("t", json.dumps({"v": cell("dog")}), name="a.jsonl")
    assert tree.column("t") == [cell(0), cell(1), cell(1)]


def test_classes_that_are_named_by_numbers(root, tree):
    write(root / "t/0.parquet", labelled([0], classes("1", "2")))
    with pytest.raises(MisfitError, match="name of one class and the number of another"):
        tree.append("t", "v\n1\n")
    tree.append("t", {"v": ["1", "2"]})
    assert tree.column("t") == [0, 0, 1]


def test_write_table_keeps_to_the_classes_of_the_card(root):
    def add(number):
        return fsmount.write_table(root / "data", [{"v": number}], {"v": "int64"}, append=True)

    add(0)
    features = [{"name": "v", "dtype": {"class_label": {"names": ["cat", "dog"]}}}]
    card = f"dataset_info:\n  features: {json.dumps(features)}"
    (root / "README.md").write_text(f"---\n{card}\n---\n")
    with pytest.raises(fsmount.Error, match="7 is not one of its 2 classes"):
        add(7)
    assert len(add(1)) == 2


@pytest.mark.parametrize("name", ["id", None])
def test_an_index_that_pandas_would_lose_must_be_stored_first(root, tree, name):
    stored(root, pd.DataFrame({"v": [4, 5, 6]}, pd.RangeIndex(101, 104, name=name)))
    fsmount.copy(fsmount.open(root / "t"), root / "copy")
    more = pd.DataFrame({"v": [7]}, pd.Index([500], name=name)).to_csv()
    with pytest.raises(MisfitError, match="store it first, with `fsmount copy`"):
        tree.append("t", more)
    tree.append("copy", more)
    assert sorted(pd.read_parquet(root / "copy").index) == [101, 102, 103, 500]


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_pandas_lists_and_time_spans(root, tree, suffix):
    frame = pd.DataFrame(
        {
            "words": [["a", "it's", 'b, "c"\n'], np.array(["a", "b"]), []],
            "numbers": [np.array([3.0, 4.5e-9]), [np.float64(1 / 3), None], np.arange(40.0)],
            "record": [{"a": 1, "b": [True]}, {"a": None, "b": np.array([False, True])}, None],
            "span": pd.to_timedelta(["1h", "-3 days", "400 days 00:00:01.000001"]),
        }
    )
    stored(root, frame)
    tree.append("t", frame.to_csv if suffix == "csv" else frame.to_excel, name=f"a.{suffix}")
    rows = pq.read_table(root / "t").to_pylist()
    assert rows[3:] == rows[:3]


@pytest.mark.parametrize("partitions", [None, ["k"]])
def test_a_column_with_no_type_takes_that_of_its_first_values(root, tree, partitions):
    frame = pd.DataFrame({"v": [0], "note": [None], "tags": [[]], "score": [None], "k": ["a"]})
    pq.write_to_dataset(pa.Table.from_pandas(frame), root / "t", partitions)
    header = "v,note,tags,score,k\n"
    with pytest.raises(MisfitError, match="'score' has no type yet"):
        tree.append("t", f"{header}1,,[],2.5,b\n")
    tree.append("t", f"{header}1,late,['x'],,b\n")
    tree.append("t", {"v": [2], "note": [None], "tags": [[]], "score": [2.5], "k": ["c"]})
    expected = [(0, None, [], None, "a"), (1, "late", ["x"], None, "b"), (2, None, [], 2.5, "c")]
    for rows in (tree.rows("t"), pa.Table.from_pandas(pd.read_parquet(root / "t"))):
        assert [tuple(row.values()) for row in rows.sort_by("v").to_pylist()] == expected
    with offline_duckdb() as database:
        assert database.sql(f"from '{root}/t/**/*.parquet' order by v").fetchall() == expected
