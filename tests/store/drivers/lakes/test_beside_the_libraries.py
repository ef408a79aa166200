"""Random writes, deletes and changes of schema. Every version must have its library's rows."""

import datetime
import decimal
import itertools
import random

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pyiceberg import transforms, types

import fsmount
from tests.support import lakes
from tests.support.lakes import rows_of
from tests.support.needs import IS_LONG

SEEDS = range(40 if IS_LONG else 2)
STEPS = 14 if IS_LONG else 8
POINT = pa.struct([("x", pa.int32()), ("tags", pa.list_(pa.string()))])
SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        "site": pa.string(),
        "day": pa.date32(),
        "count": pa.int32(),
        "price": pa.decimal128(9, 2),
        "at": pa.timestamp("us", "UTC"),
        "point": POINT,
        "rate": pa.float64(),
        "marks": pa.map_(pa.string(), pa.int64()),
    }
)


class Rows:
    def __init__(self, seed):
        self.random, self._ids = random.Random(seed), itertools.count()

    def of(self, schema):
        rows = [
            {f.name: next(self._ids) if f.name == "id" else self._value(f.type) for f in schema}
            for _ in range(self.random.randint(1, 12))
        ]
        return pa.Table.from_pylist(rows, schema)

    def some_of(self, count):
        return self.random.sample(range(count), self.random.randint(1, count))

    def _value(self, kind):
        number = self.random.randrange(4)
        if self.random.random() < 0.15:
            return None
        if pa.types.is_struct(kind):
            return {field.name: self._value(field.type) for field in kind}
        if pa.types.is_map(kind):
            return [(f"k{n}", self._value(kind.item_type)) for n in range(number)]
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            return [self._value(kind.value_type) for _ in range(number)]
        if pa.types.is_date(kind):
            return datetime.date(1969, 12, 30) + datetime.timedelta(number)
        if pa.types.is_timestamp(kind):
            return datetime.datetime(2024, 1, 1 + number, 23, 59, 59, 999_999, datetime.UTC)
        if pa.types.is_floating(kind):
            return [0.001, 0.1, 16777217.0, -2.0][number]
        if pa.types.is_decimal(kind):
            return decimal.Decimal(number * 101) / 100
        return number - 1 if pa.types.is_integer(kind) else ["a", "b c", "ü/%20=", "007"][number]


def check(ours, theirs, choose):
    assert ours.columns == tuple(theirs.column_names)
    assert rows_of(ours.to_arrow()) == rows_of(theirs)
    assert len(ours) == len(theirs)
    number = choose.randrange(40)
    filters = {
        f"where_id_eq_{number}": pc.field("id") == number,
        f"where_id_gt_{number}/where_site_ne_a": (pc.field("id") > number)
        & (pc.field("site") != "a"),
        "where_site_in_a+007": pc.field("site").isin(["a", "007"]),
        "where_rate_eq_0.001": pc.field("rate") == 0.001,
        "where_rate_gt_16777216": pc.field("rate") > 16777216,
        "where_site_null": pc.field("site").is_null(),
        "where_day_le_19691231": pc.field("day") <= datetime.date(1969, 12, 31),
        "where_day_eq_19691230": pc.field("day") == datetime.date(1969, 12, 30),
        "where_at_ge_20240103": pc.field("at") >= pa.scalar(1704240000 * 10**6, SCHEMA[5].type),
    }
    names = ["id", "site", "day", "at", "rate"]
    tested = theirs.select(names).cast(pa.schema(map(SCHEMA.field, names)))
    for view in choose.sample(sorted(filters), 3):
        assert lakes.ids_in(ours.view(view).to_arrow()) == lakes.ids_in(
            tested.filter(filters[view])
        )


@pytest.mark.parametrize("seed", SEEDS)
def test_delta(tmp_path, seed):
    rows, mode = Rows(seed), ["name", "none", "id"][seed % 3]
    choose, has_vectors = rows.random, seed % 4 != 1
    deltalake.write_deltalake(
        tmp_path,
        rows.of(SCHEMA),
        partition_by=choose.choice([None, ["site"], ["day", "site"], ["at"], ["price"], ["rate"]]),
        configuration={"delta.columnMapping.mode": mode}
        | {"delta.enableDeletionVectors": str(has_vectors).lower()},
    )

    def rename(fields):
        fields[3]["name"] += "x"
        fields[6]["type"]["fields"][0]["name"] += "x"

    steps = ["append", "delete", "update", "compact", "checkpoint", "overwrite", "restore"]
    steps += ["vector"] * 3 * has_vectors + ["append"]
    steps += ["add column"] * 2 if mode == "none" else ["rename", "drop"]
    for number in range(STEPS):
        table, step = deltalake.DeltaTable(tmp_path), choose.choice(steps)
        schema = pa.schema(table.schema().to_arrow())
        if step in ("append", "overwrite"):
            deltalake.write_deltalake(table, rows.of(schema), mode=step)
        elif step == "add column":
            wider = schema.append(pa.field(f"new{number}", pa.string()))
            deltalake.write_deltalake(table, rows.of(wider), mode="append", schema_mode="merge")
        elif step == "delete":
            table.delete(f"id % 3 = {choose.randrange(3)}")
        elif step == "update":
            table.update({"site": "'moved'"}, predicate=f"id % 4 = {choose.randrange(4)}")
        elif step == "compact" and mode == "none":
            table.optimize.compact()
        elif step == "checkpoint":
            table.create_checkpoint()
        elif step == "restore" and table.version() and mode == "none" and not has_vectors:
            table.restore(choose.randrange(table.version()))
        elif step == "vector" and (files := lakes.delta_files(tmp_path)):
            path = choose.choice(sorted(files))
            lakes.delete_by_vector(tmp_path, path, rows.some_of(files[path]), inline=number % 2)
        elif step == "rename":
            lakes.change_delta_schema(tmp_path, rename)
        elif step == "drop" and len(schema) == len(SCHEMA):
            lakes.change_delta_schema(tmp_path, list.pop)

    check(fsmount.open(tmp_path), lakes.read_delta(tmp_path), choose)
    history = fsmount.open(tmp_path, ".history")
    assert list(history) == [str(n) for n in range(deltalake.DeltaTable(tmp_path).version() + 1)]
    for version in history:
        check(history[version], lakes.read_delta(tmp_path, int(version)), choose)


@pytest.mark.filterwarnings("ignore:Delete operation did not match")
@pytest.mark.parametrize("seed", SEEDS)
def test_iceberg(tmp_path, seed):
    rows, version = Rows(seed), 1 if seed % 4 == 2 else 2
    table = lakes.iceberg_catalog(tmp_path / "catalog.db", tmp_path).create_table(
        "n.t", SCHEMA, properties={"format-version": version}
    )
    choose = rows.random
    partitions = [("site", transforms.IdentityTransform()), ("at", transforms.DayTransform())]
    partitions += [("id", transforms.BucketTransform(3)), ("day", transforms.BucketTransform(2))]
    partitions += [("rate", transforms.IdentityTransform())]
    choose.shuffle(partitions)
    steps = ["append"] * 3 + ["delete", "overwrite", "partition", "partition", "rollback"]
    steps += ["rename", "replace", "widen", "nest"] + ["positions"] * 3 * (version == 2)
    for number, step in enumerate(["append", *choose.choices(steps, k=STEPS), "append"]):
        schema = table.schema().as_arrow()
        counted = schema.names[3]
        if step in ("append", "overwrite"):
            getattr(table, step)(rows.of(schema))
        elif step == "delete":
            table.delete(f"id in {tuple(choose.sample(range(30), 12))}")
        elif step == "positions" and (tasks := list(table.scan().plan_files())):
            file = choose.choice(tasks).file
            lakes.delete_by_position(table, file, rows.some_of(file.record_count))
        elif step == "partition" and partitions:
            table.update_spec().add_field(*partitions.pop()).commit()
        elif step == "rollback" and (parent := table.current_snapshot().parent_snapshot_id):
            table.manage_snapshots().rollback_to_snapshot(parent).commit()
        elif step == "rename":
            table.update_schema().rename_column(counted, f"count{number}").commit()
        elif step == "replace":  # the name comes back, but not the values
            table.update_schema().delete_column("price").commit()
            table.update_schema().add_column("price", types.StringType()).commit()
        elif step == "widen":
            table.update_schema().update_column(counted, types.LongType()).commit()
        elif step == "nest":
            with table.update_schema() as change:
                change.rename_column(f"point.{schema.field('point').type[0].name}", f"x{number}")
                change.add_column(("point", f"y{number}"), types.LongType())

    check(fsmount.open(tmp_path / "n/t"), table.scan().to_arrow(), choose)
    history = fsmount.open(tmp_path, "n/t/.history")
    assert set(history) >= {str(entry.snapshot_id) for entry in table.history()}
    for snapshot in table.snapshots():
        theirs = table.scan(snapshot_id=snapshot.snapshot_id).to_arrow()
        check(history[str(snapshot.snapshot_id)], theirs, choose)
