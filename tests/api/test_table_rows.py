"""Tables from Python: values, order, shares and mixtures."""

import datetime
import decimal
import io
import itertools
import multiprocessing
import pickle
import subprocess
import sys
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fsmount
from tests.support import corpus
from tests.support.tables import encode, read_arrow, write
from tests.support.training import batch_ids, ids, joined, numbered

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.integers(0, 256, (100, 6, 5, 3), np.uint8)
MATRICES = RANDOM.normal(size=(100, 2, 3))


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for part, rows in enumerate([range(37), range(37, 100)]):
        columns = {
            "id": list(rows),
            "image": [encode(PIXELS[n]) for n in rows],
            "matrix": [npy(MATRICES[n]) for n in rows],
            "name": [f"row {n}" for n in rows],
        }
        write(folder / f"part-{part}.parquet", columns, row_group_size=6)
    return folder


@pytest.fixture(scope="module")
def table(folder):
    return fsmount.open(folder)


def open_columns(folder, **columns):
    write(folder / "made.parquet", columns)
    return fsmount.open(folder / "made.parquet")


@pytest.mark.parametrize("threads", [1, 3])
def test_rows_and_batches_are_decoded_in_order(table, threads):
    rows = list(table.rows(threads=threads))
    assert ids(rows) == list(range(100))
    assert np.array_equal([row["image"] for row in rows], PIXELS)
    assert np.array_equal([row["matrix"] for row in rows], MATRICES)
    batches = list(table.batches(32, threads=threads))
    assert [len(batch["id"]) for batch in batches] == [32, 32, 32, 4]
    assert batches[0]["image"].dtype == np.uint8
    assert np.array_equal(np.concatenate([batch["image"] for batch in batches]), PIXELS)
    assert batches[3]["name"].tolist() == ["row 96", "row 97", "row 98", "row 99"]


def test_values_can_be_changed_without_touching_the_cache(table):
    for values in [table[0], next(table.batches(2))]:
        values["image"][...] = values["matrix"][...] = 0
    next(table.batches(2))["id"][...] = -1
    assert table[0]["id"] == 0
    assert np.array_equal(table[0]["matrix"], MATRICES[0])


def test_undecoded_rows_are_the_stored_bytes(table, folder):
    assert table.to_arrow().equals(stored := pq.read_table(folder))
    assert list(table.rows(decode=False)) == stored.to_pylist()


def test_random_access(table):
    assert np.array_equal(table[-1]["image"], PIXELS[99])
    assert np.array_equal(table[[90, 3, 3, -2]]["matrix"], MATRICES[[90, 3, 3, -2]])
    assert table[50:20:-7]["id"].tolist() == list(range(50, 20, -7))
    assert table[5:5]["id"].tolist() == []
    for outside in (100, -101, [0, 100], 10**30):
        with pytest.raises(IndexError, match="has 100 rows"):
            table[outside]
    for wrong in ("image", [True, False], [0.5], [[1]], 1.0, True, (1, 2)):
        with pytest.raises(fsmount.UsageError, match="row"):
            table[wrong]


def test_nulls_times_and_lists_keep_their_values(tmp_path):
    moment = datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)
    table = open_columns(
        tmp_path,
        big=pa.array([2**63 + 1, None], pa.uint64()),
        flag=[True, None],
        x=pa.array([1.5, None], pa.float32()),
        when=pa.array([moment, None], pa.timestamp("us", "Europe/Paris")),
        day=[moment.date(), None],
        time=[datetime.time(1, 2), None],
        price=[decimal.Decimal("1.10"), None],
        pair=pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)),
        ragged=[[1], [2, 3]],
        holes=[[2**60 + 1, None], None],
        record=[{"a": 1}, None],
        blob=[b"\0", None],
        image=[encode(PIXELS[0]), None],
        photo=[{"bytes": encode(PIXELS[n]), "path": "a.png"} for n in (0, 1)],
        tensor=pa.FixedShapeTensorArray.from_numpy_ndarray(MATRICES[:2]),
    )
    for batch in (table[:], next(table.batches(2, transform=dict))):
        assert batch["big"].tolist() == [2**63 + 1, None]
        assert batch["flag"].tolist() == [True, None]
        np.testing.assert_array_equal(batch["x"], np.float32([1.5, np.nan]), strict=True)
        assert batch["when"].tolist() == [moment.replace(tzinfo=None), None]
        assert batch["day"].tolist() == [moment.date(), None]
        assert batch["time"].tolist() == [datetime.timedelta(minutes=62), None]
        assert batch["price"].tolist() == [decimal.Decimal("1.10"), None]
        np.testing.assert_array_equal(batch["pair"], np.int16([[1, 2], [3, 4]]), strict=True)
        assert [cell.tolist() for cell in batch["ragged"]] == [[1], [2, 3]]
        assert (batch["holes"][0].tolist(), batch["holes"][1]) == ([2**60 + 1, None], None)
        assert batch["record"].tolist() == [{"a": 1}, None]
        assert batch["blob"].tolist() == [b"\0", None]
        assert np.array_equal(batch["image"][0], PIXELS[0])
        assert batch["image"][1] is None
        assert np.array_equal(batch["photo"], PIXELS[:2])
        assert np.array_equal(batch["tensor"], MATRICES[:2])


def test_neighbouring_arrays_may_differ_in_layout(tmp_path):
    square = np.arange(9, dtype="<i4").reshape(3, 3)
    arrays = [square, square + 1, square.T, square.T + 1, square.astype(">i4"), square.view("f4")]
    arrays += [square.astype(">i4"), square.astype(">i4") * 2, square[:0], square[:0], square[1, 1]]
    rows = list(open_columns(tmp_path, array=[npy(values) for values in arrays]))
    for row, values in zip(rows, arrays, strict=True):
        assert row["array"].dtype == values.dtype.newbyteorder("=")
        assert np.array_equal(row["array"], values)


def test_windows_stack_their_images(table):
    windows = table.view("ngram_3_id")[[0, 36]]
    assert np.array_equal(windows["image"], PIXELS[[[0, 1, 2], [36, 37, 38]]])


@corpus.needs_corpus
@pytest.mark.parametrize("entry", corpus.entries("petastorm"), ids=corpus.name_of)
def test_petastorm_datasets_decode(entry):
    rows = list(fsmount.open(corpus.ROOT / entry["source"]))
    (row,) = (row for row in rows if row["id"] == entry["sample"]["id"])
    assert len(rows) == entry["rows"]
    assert corpus.sha256(row["image_png"]) == entry["sample"]["image_png_pixels_sha256"]
    assert corpus.sha256(row["matrix"]) == entry["sample"]["matrix_sha256"]


@pytest.mark.parametrize(
    "cell", [encode(PIXELS[1])[:60], b"text", npy(MATRICES[0])[:-1], npy(np.array([{}]))]
)
def test_a_bad_cell_names_its_column_and_row(tmp_path, cell):
    table = open_columns(tmp_path, id=[7, 8], image=[encode(PIXELS[0]), cell])
    with pytest.raises(fsmount.DataError, match=r"made\.parquet: column 'image', .* with id 8: "):
        list(table)
    assert np.array_equal(table[0]["image"], PIXELS[0])


def test_each_epoch_has_the_order_of_a_shuffle_view(table, folder, mount):
    mounted = mount(folder)
    orders = [read_arrow(mounted / f"shuffle_{seed}")["id"].to_pylist() for seed in (5, 6, 7)]
    assert len({tuple(order) for order in orders}) == 3
    assert ids(table.rows(epochs=3, shuffle=True, seed=5)) == joined(orders)
    assert (
        joined(batch_ids(table.batches(9, epochs=range(2, 3), shuffle=True, seed=5))) == orders[2]
    )
    endless = table.rows(epochs=None, shuffle=True, seed=5)
    assert ids(itertools.islice(endless, 250)) == joined(orders)[:250]


def test_a_predicate_and_a_transform(table):
    seen = set()

    def is_bright(row):
        seen.update(row)
        return row["image"].mean() > 128

    bright = np.flatnonzero(PIXELS.mean(axis=(1, 2, 3)) > 128)
    kept = table.filter(is_bright, ["image"])
    assert (len(kept), seen) == (len(bright), {"image"})
    assert kept[3]["id"] == bright[3]
    assert sorted(ids(kept.view("where_id_ge_50").rows(shuffle=True))) == [*bright[bright >= 50]]
    (batch,) = kept.batches(100, transform=lambda row: {"red": row["image"][..., 0]})
    assert np.array_equal(batch["red"], PIXELS[bright, ..., 0])
    nothing = table.filter(lambda row: False, ["id"])
    assert list(nothing.rows(epochs=None, shuffle=True)) == []
    assert nothing.to_arrow().shape == (0, 4)


def test_the_callers_own_exceptions_pass_through(table):
    def fail(row):
        raise OSError("mine")

    for attempt in (lambda: next(table.rows(transform=fail)), lambda: table.filter(fail, ["id"])):
        with pytest.raises(OSError, match=r"^mine$"):
            attempt()


@settings(max_examples=60)
@given(st.integers(0, 100), st.integers(1, 5), st.integers(1, 12), st.booleans(), st.booleans())
def test_ranks_share_an_epoch_in_equally_many_batches(table, count, ranks, size, drop, shuffle):
    table = table.view(f"cols_id/where_id_lt_{count}")
    order = ids(table.rows(shuffle=shuffle))
    shares = [ids(table.rows(shuffle=shuffle, rank=rank, ranks=ranks)) for rank in range(ranks)]
    assert joined(shares) == order
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    options = {"shuffle": shuffle, "ranks": ranks, "drop_last": drop}
    if not drop and count % ranks and (size == 1 or count < ranks):
        with pytest.raises(fsmount.UsageError, match="equally many"):
            table.batches(size, **options)
        return
    batches = [batch_ids(table.batches(size, rank=rank, **options)) for rank in range(ranks)]
    assert len(set(map(len, batches))) == 1
    assert all((size if drop else 1) <= len(batch) <= size for batch in joined(batches))
    kept = count // ranks // size * size if drop else None
    assert list(map(joined, batches)) == [share[:kept] for share in shares]


def send_ids(table, pipe):
    pipe.send(ids(table))


def test_copies_keep_their_rows_when_parts_are_added(tmp_path):
    numbered(tmp_path, 30, name="part-1.parquet")
    table = fsmount.open(tmp_path, "shuffle_1", ttl=0).view("where_id_ge_4")
    table = table.filter(lambda row: row["id"] % 2, ["id"])
    order = ids(table)
    assert sorted(order) == list(range(5, 30, 2))
    assert len(numbered(tmp_path, 10, first=100, name="part-0.parquet")) == 40
    assert ids(pickle.loads(pickle.dumps(table))) == order
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=send_ids, args=(table, theirs))
    child.start()
    theirs.close()
    assert ours.recv() == order
    child.join()


@pytest.mark.parametrize(
    "view",
    [
        *("cols_id", "rows_3-20_step2", "where_id_ge_5/where_id_in_4+9", "where_id_notnull"),
        *("split_id_0-50", "shuffle_3/shard_1of3_even", "ngram_2_id_gap1_disjoint"),
    ],
)
def test_every_view_can_be_opened_and_pickled(tmp_path, view):
    expected = numbered(tmp_path, 30).view(view).to_arrow()
    assert len(expected)
    assert pickle.loads(pickle.dumps(fsmount.open(tmp_path, view))).to_arrow() == expected


def test_a_copy_refuses_a_part_that_was_replaced(tmp_path):
    pickled = pickle.dumps(numbered(tmp_path, 30))
    numbered(tmp_path, 30, first=1000)
    with pytest.raises(fsmount.ConflictError, match=r"part-0\.parquet changed"):
        list(pickle.loads(pickled))


def test_a_mixture_keeps_its_weights_and_cycles_each_table(tmp_path):
    large, small = numbered(tmp_path / "a", 90), numbered(tmp_path / "b", 10, first=1000)
    mixture = fsmount.mix([large, small], [3, 1], rows=40)
    drawn = ids(mixture.rows(epochs=9, shuffle=True))
    assert (len(mixture), len(drawn)) == (40, 360)
    assert {sum(n >= 1000 for n in drawn[at : at + 8]) for at in range(0, 360, 8)} == {2}
    assert Counter(drawn) == dict.fromkeys(range(90), 3) | dict.fromkeys(range(1000, 1010), 9)
    assert [n for n in drawn if n < 1000] == ids(large.rows(epochs=3, shuffle=True))
    options = {"epochs": range(4, 5), "shuffle": True, "ranks": 3}
    shares = [batch_ids(mixture.batches(5, rank=rank, **options)) for rank in range(3)]
    assert joined(joined(shares)) == drawn[160:200]


def test_mixed_tables_need_the_same_columns(table, tmp_path):
    reordered = table.view("cols_name+matrix+image+id")
    for row in fsmount.mix([table, reordered, table], [0.2, 0.8, 0], rows=20):
        assert np.array_equal(row["image"], PIXELS[row["id"]])
    with pytest.raises(fsmount.UsageError, match=r"column 'image' is binary in .* but absent in"):
        fsmount.mix([table, numbered(tmp_path, 3)], [1, 1])


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda t: t.batches(0), "batch_size is a whole number from 1"),
        (lambda t: t.batches(2.5), "batch_size"),
        (lambda t: t.rows(epochs=-1), "epochs"),
        (lambda t: t.rows(seed=-1), "seed"),
        (lambda t: t.rows(shuffle=42), "a number goes in seed"),
        (lambda t: t.rows(rank=2, ranks=2), "no rank 2 of 2"),
        (lambda t: t.view("cols_nothing"), "no column 'nothing'"),
        (lambda t: t.filter(bool, ["nothing"]), "no column 'nothing'"),
        (lambda t: next(t.batches(2, transform=lambda row: None)), "returns a dict, not NoneType"),
        (lambda t: next(t.batches(2, transform=lambda row: {row["name"]: 1})), "the keys"),
        (lambda t: fsmount.mix([t], [1, 2]), "one weight for each"),
        (lambda t: fsmount.mix([t, t], [1, np.nan]), "finite"),
        (lambda t: fsmount.mix([t, t], [1, 1e-9]), "would get none"),
        (lambda t: fsmount.mix([t, t.view("where_id_lt_0")], [1, 1]), "no rows to mix"),
    ],
)
def test_bad_arguments_name_the_cause(table, attempt, cause):
    with pytest.raises(fsmount.UsageError, match=cause):
        attempt(table)


def test_extras_are_imported_only_on_use(folder):
    script = """if True:
        import sys, fsmount
        table = fsmount.open(sys.argv[1])
        next(table.rows()), fsmount.from_spark, fsmount.write_table, fsmount.mix
        assert not {"torch", "tensorflow", "pyspark", "fsmount.fuse"} & sys.modules.keys()
        sys.modules["torch"] = None
        table.to_torch(1)
    """
    result = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert "fsmount[torch]" in result.stderr.splitlines()[-1]


def test_a_column_opens_as_an_array(folder):
    images = fsmount.open(folder, "columns/image")
    assert isinstance(images, fsmount.Array)
    np.testing.assert_array_equal(images[30:40], PIXELS[30:40])
    np.testing.assert_array_equal(fsmount.open(folder, "rows_5-9/columns/id"), range(5, 9))
