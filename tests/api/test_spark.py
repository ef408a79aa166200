"""Run by `scripts/test --all`."""

import datetime
import decimal
import os
import pickle
import sys

import numpy as np
import pytest

import fsmount
from fsmount.cli.demo import shapes
from tests.support.training import ids

sql = pytest.importorskip("pyspark.sql")


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    settings = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.sql.shuffle.partitions": "2",
        "spark.sql.warehouse.dir": str(tmp_path_factory.mktemp("warehouse")),
    }
    with sql.SparkSession.builder.master("local[2]").config(map=settings).getOrCreate() as session:
        yield session


def test_a_dataframe_becomes_a_table_until_deleted(spark, tmp_path):
    cache = tmp_path / "a cache %20 [é]#?"
    df = spark.range(1000, numPartitions=3).selectExpr("id", "array(id, -id) as pair")
    other = fsmount.from_spark(df.limit(5), cache.as_uri())
    with fsmount.from_spark(df, cache) as table:
        assert table[:]["pair"].tolist() == [[n, -n] for n in range(1000)]
        assert ids(pickle.loads(pickle.dumps(table))) == ids(fsmount.open(table.url))
    assert [str(path) for path in cache.iterdir()] == [other.url]
    assert len(other) == 5
    other.delete()
    other.delete()
    assert list(tmp_path.rglob("*")) == [cache]


def test_values_and_vectors_carry_over(spark, tmp_path):
    from pyspark.ml.linalg import Vectors

    moment = datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.UTC)
    rows = [
        (moment, decimal.Decimal("1.5"), "é", Vectors.dense([0.1, 2, 3])),
        (None, None, None, Vectors.sparse(3, {1: 7})),
        (None, None, "", None),
    ]
    df = spark.createDataFrame(rows, ["when", "price", "text", "the.features"])
    batch = fsmount.from_spark(df, tmp_path)[:]
    assert batch["when"][0] == np.datetime64("2020-01-02T03:04:05.000006")
    assert batch["price"].tolist() == [decimal.Decimal("1.5"), None, None]
    assert batch["text"].tolist() == ["é", None, ""]
    dense, sparse, missing = batch["the.features"]
    assert (dense.tolist(), sparse.tolist(), missing) == ([0.1, 2, 3], [0, 7, 0], None)


def test_a_dataframe_without_rows(spark, tmp_path):
    numbers = spark.range(10)
    for df in (numbers.limit(0), numbers.where("id > 20").repartition(2).distinct()):
        table = fsmount.from_spark(df, tmp_path)
        assert (len(table), table.columns) == (0, ("id",))


def test_a_failed_job_leaves_nothing(spark, tmp_path):
    df = spark.range(10, numPartitions=2).where("assert_true(id < 9, 'too large') is null")
    with pytest.raises(Exception, match="too large"):
        fsmount.from_spark(df, tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    with pytest.raises(fsmount.UsageError, match="takes a Spark DataFrame, not list"):
        fsmount.from_spark([], tmp_path)


def test_parts_left_on_an_executors_disk_are_noticed(spark, tmp_path, monkeypatch):
    write = sql.DataFrameWriter.parquet

    def lose_a_part(writer, path):
        write(writer, path)
        next(tmp_path.glob("*/part-*")).unlink()

    monkeypatch.setattr(sql.DataFrameWriter, "parquet", lose_a_part)
    with pytest.raises(fsmount.DataError, match="has 5 of the 10 rows"):
        fsmount.from_spark(spark.range(10, numPartitions=2), tmp_path)


def test_spark_reads_mounted_views(spark, tmp_path, mount):
    shapes.write(tmp_path / "shapes")
    stored = spark.read.parquet(str(tmp_path / "shapes")).where("label = 'circle'").collect()
    stored.sort()
    view = mount(tmp_path / "shapes") / "where_label_eq_circle"
    columns = "id long, label string, size float"
    expected = [(row.id, row.label, row.size) for row in stored]
    assert len(expected) > 400
    lines = spark.read.json(str(view / "drop_image/data.jsonl"), columns)
    cells = spark.read.csv(str(view / "drop_image/data.csv"), columns, header=True)
    assert lines.collect() == cells.collect() == expected
    images = spark.read.format("binaryFile").load(str(view / "rows_0-20/columns/image/cells"))
    assert [row.content for row in images.sort("path").collect()] == [r.image for r in stored[:20]]


def test_spark_reads_what_write_table_wrote(spark, tmp_path):
    schema = {"id": int, "pose": fsmount.Column("float32", (2,))}
    fsmount.write_table(tmp_path / "t", ({"id": n, "pose": [n, 1]} for n in range(9)), schema)
    odd = fsmount.from_spark(spark.read.parquet(str(tmp_path / "t")).where("id % 2 = 1"), tmp_path)
    assert odd[:]["pose"].tolist() == [[n, 1] for n in (1, 3, 5, 7)]
