"""Folders that a Spark stream writes, with logs as Spark 3.5 spells them."""

import json
import re
import shutil
from urllib.parse import quote

import pytest

import fsmount
from fsmount.store.writing.tables.fitting import MisfitError
from tests.support.tables import write

ELSEWHERE = "hdfs://cluster/old%20home/run=1"


@pytest.fixture
def sink(root):
    (sink := root / "t").mkdir()
    return sink


def part(name):
    folder, _, stem = name.rpartition("/")
    return f"{folder}/part-00000-{stem}.c000.snappy.parquet".lstrip("/")


def store(sink, *names):
    for name in names:
        write(sink / part(name), {"v": [name.rpartition("/")[2]]})


def log(sink, batch, added=(), deleted=()):
    lines = [
        json.dumps({"path": f"{ELSEWHERE}/{quote(part(n), '/=')}", "isDir": False, "action": verb})
        for verb, names in (("add", added), ("delete", deleted))
        for n in names
    ]
    (sink / "_spark_metadata").mkdir(exist_ok=True)
    (sink / "_spark_metadata" / str(batch)).write_text("\n".join(["v1", *lines]))


def test_only_committed_parts_count_in_the_order_of_their_batches(sink, tree):
    store(sink, "z", "y", "x", "retried", "expired", "gone")
    (sink / part("cut")).write_bytes(b"PAR1")
    (sink / "checkpoint/offsets").mkdir(parents=True)
    log(sink, 7, ["expired"])
    log(sink, "8.compact", ["z", "gone"])
    log(sink, 9, ["y"], deleted=["gone"])
    log(sink, 10)
    log(sink, 11, ["x"])
    log(sink, ".12.b3f1.tmp", ["retried"])
    assert tree.column("t") == ["z", "y", "x"]
    assert f"{part('retried')} is not a part" in tree.info("t")["notes"]
    assert tree.column(f"t/{part('retried')}") == ["retried"]
    log(sink, 12, ["retried"])
    assert tree.column("t") == ["z", "y", "x", "retried"]


def test_partitions_honour_the_log_above_them_also_as_the_source(sink, tree, bucket):
    odd = "k=a b%25"
    committed = [f"{odd}/j=1/a", f"{odd}/j=2/b", "k=c/j=1/a"]
    store(sink, *committed, f"{odd}/j=1/orphan", f"{odd}/j=2/a", "k=d/j=1/orphan")
    log(sink, 0, committed)
    assert tree.column("t", "k") == ["a b%", "a b%", "c"]
    assert tree.column(f"t/{odd}") == ["a", "b"]
    assert "has no rows yet" in tree.info("t/k=d")["error"]
    assert fsmount.open(sink / odd / "j=1").to_arrow()["v"].to_pylist() == ["a"]
    shutil.rmtree(sink / odd)
    store(sink, "k=c/j=1/orphan")
    bucket.upload(sink)
    assert len(fsmount.open(f"{bucket.url}/k=c", endpoint=bucket.endpoint)) == 1


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda sink: (sink / part("a")).unlink(), f"{part('a')} is missing"),
        (lambda sink: log(sink, 2, ["b"]), "batch 1 is missing"),
        (lambda sink: (sink / "_spark_metadata/1").write_text("v2\n{}"), "only v1 is known"),
        (lambda sink: (sink / "_spark_metadata/1").write_text("v1\n{"), "Expecting"),
        (lambda sink: (sink / "_spark_metadata/0").unlink(), "has no rows yet"),
    ],
)
def test_a_log_that_cannot_be_followed_gives_no_table(sink, tree, damage, reason):
    store(sink, "a", "b")
    log(sink, 0, ["a"])
    damage(sink)
    assert re.search(reason, tree.info("t")["error"])
    assert tree.names("t") == ["info.json"]


def test_sinks_that_are_named_like_partitions_are_not_joined(sink, tree):
    store(sink / "run=1", "a", "orphan")
    log(sink / "run=1", 0, ["a"])
    assert (tree.names("t"), tree.column("t/run=1")) == (["run=1"], ["a"])


def test_a_stream_of_another_format_stays_a_folder(sink, tree):
    (sink / "_spark_metadata").mkdir()
    (sink / "part-0.json").write_text("{}")
    assert tree.names("t") == ["_spark_metadata", "part-0.json"]
    (sink / "_spark_metadata/0").write_text('v1\n{"path":"file:///t/part-0.json","action":"add"}')
    assert tree.names("t") == ["_spark_metadata", "part-0.json"]


@pytest.mark.parametrize(("folder", "rows"), [("t", "v,k\nb,1\n"), ("t/k=1", "v\nb\n")])
def test_rows_that_spark_would_not_see_are_refused(sink, tree, folder, rows):
    store(sink, "k=1/a")
    log(sink, 0, ["k=1/a"])
    with pytest.raises(MisfitError, match="Spark reads only the parts"):
        tree.append(folder, rows)
    assert len(list(sink.rglob("*.parquet"))) == 1
