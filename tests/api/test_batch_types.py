"""A column's type does not depend on which rows fall in a batch."""

import json

import numpy as np
import pyarrow as pa
import pytest

import fsmount
from fsmount.api.training import stacking
from tests.support.tables import encode, write

SMALL, LARGE = (encode(np.zeros((side, side), np.uint8)) for side in (2, 3))
ODD_LAST = {
    "count": [1, None],
    "flag": [True, None],
    "tokens": [[1, 2], [3]],
    "absent": [[1.0], None],
    "holes": [[1, 2], [3, None]],
    "words": [["a"], ["b", "c"]],
    "grids": [[[1, 2], [3, 4]], [[1], [2], [3]]],
    "rings": [[[1, 2], [3, 4]], [[1], [2, 3]]],
    "image": [SMALL, LARGE],
    "no_image": [SMALL, None],
    "frames": [[SMALL, SMALL], [SMALL, LARGE]],
}


def open_rows(path, cases, count=8, **settings):
    columns = {name: [usual] * (count - 1) + [last] for name, (usual, last) in cases.items()}
    features = {"frames": {"_type": "List", "feature": {"_type": "Image"}}}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    write(path, pa.table(columns, metadata=notes), row_group_size=3, **settings)
    return fsmount.open(path)


def kind_of(value):
    return (value.dtype.str, value.ndim) if isinstance(value, np.ndarray) else type(value)


@pytest.mark.parametrize("has_statistics", [True, False])
def test_one_odd_row_makes_objects_of_every_batch(tmp_path, has_statistics):
    table = open_rows(tmp_path / "t.parquet", ODD_LAST, write_statistics=has_statistics)
    passing_on = table.batches(2, transform=lambda row: {k: row[k] for k in row})
    for batch in (*table.batches(1), *table.batches(3, shuffle=True), *passing_on, table[:2]):
        assert {name: kind_of(values) for name, values in batch.items()} == dict.fromkeys(
            ODD_LAST, ("|O", 1)
        )
    renamed = table.batches(2, transform=lambda row: {"y": row["count"]})
    assert {kind_of(batch["y"]) for batch in renamed} == {("|O", 1)}
    for name, expected in {"grids": ("<i8", 2), "rings": ("|O", 1), "holes": ("|O", 1)}.items():
        assert {kind_of(row[name]) for row in table.rows()} == {expected}
    assert table[7]["rings"][1].tolist() == [2, 3]


def test_a_view_without_the_odd_row_stacks(tmp_path):
    table = open_rows(tmp_path / "t.parquet", ODD_LAST).view("where_count_notnull")
    batch = next(table.batches(4))
    assert batch["count"].dtype == np.int64
    assert (batch["grids"].shape, batch["frames"].shape) == ((4, 2, 2), (4, 2, 2, 2))


def test_empty_lists_have_the_dtype_of_the_others(tmp_path):
    table = open_rows(tmp_path / "t.parquet", {"n": [[1], []], "boxes": [[[1, 2]], []]})
    for batch in table.batches(1):
        assert (kind_of(batch["n"][0]), kind_of(batch["boxes"][0])) == (("<i8", 1), ("<i8", 2))


def test_tables_of_a_mixture_agree(tmp_path):
    tables = [
        open_rows(tmp_path / f"{n}.parquet", {"image": [cell] * 2, "v": [[0] * n] * 2, "n": [1, 2]})
        for n, cell in enumerate([SMALL, LARGE], 1)
    ]
    for batch in fsmount.mix(tables, [1, 1]).batches(1):
        assert [values.dtype for values in batch.values()] == [object, object, np.int64]


def test_a_large_column_is_judged_by_its_footers_and_first_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(stacking, "MOST_LOCAL_BYTES_READ", 1)
    table = open_rows(tmp_path / "t.parquet", ODD_LAST)
    first = next(table.view("cols_count+tokens+absent+no_image").batches(2))
    assert {kind_of(values) for values in first.values()} == {("|O", 1)}
    with pytest.raises(fsmount.DataError, match="column 'image' has a null or another shape"):
        list(table.view("cols_image").batches(2))
    assert [row["image"].shape for row in table.rows()][-2:] == [(2, 2), (3, 3)]


def test_torch_gets_lists_or_tensors_but_never_both(tmp_path):
    torch = pytest.importorskip("torch")
    table = open_rows(tmp_path / "t.parquet", ODD_LAST | {"x": [pa.scalar(1.0), None]})
    for batch in table.to_torch(2):
        assert isinstance(batch.pop("x"), torch.Tensor)
        assert set(map(type, batch.values())) == {list}
