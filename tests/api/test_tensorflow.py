"""Run by `scripts/test --all`."""

import numpy as np
import pytest

import fsmount
from fsmount.cli.demo import shapes
from tests.support.tables import write
from tests.support.training import as_example, batch_ids, ids, joined, numbered

tf = pytest.importorskip("tensorflow")


def test_keras_learns_the_demo_table(tmp_path):
    shapes.write(tmp_path / "shapes")
    table = fsmount.open(tmp_path / "shapes")

    def examples(view):
        batches = table.view(view).to_tensorflow(32, shuffle=True, transform=as_example)
        return batches.map(lambda batch: (batch["image"][:, 0, :, :, None], batch["label"]))

    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    convolutions = [layers.Conv2D(n, 5, 2, activation="relu") for n in (16, 32)]
    model = tf.keras.Sequential([*convolutions, layers.GlobalMaxPool2D(), layers.Dense(4)])
    loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tf.keras.optimizers.Adam(0.01), loss, metrics=["accuracy"])
    model.fit(examples("split_id_0-80"), epochs=4, verbose=0)
    assert model.evaluate(examples("split_id_80-100"), verbose=0)[1] > 0.9


def test_each_pass_is_the_next_epoch(tmp_path):
    table, options = numbered(tmp_path, 101), {"shuffle": True, "rank": 1, "ranks": 2}
    dataset = table.to_tensorflow(8, **options)
    assert len(dataset) == 7
    assert joined(batch_ids(dataset.repeat(3))) == ids(table.rows(epochs=3, **options))


def test_types_carry_over(tmp_path):
    columns = {"t": np.array([1, 2], "M8[ms]"), "s": ["é", ""], "b": [b"\0\0", b"a"]}
    write(path := tmp_path / "t.parquet", columns | {"u": np.uint64([2**63 + 1, 0])})
    (batch,) = fsmount.open(path).to_tensorflow(2).as_numpy_iterator()
    assert {name: values.tolist() for name, values in batch.items()} == {
        "t": [1, 2],
        "s": ["é".encode(), b""],
        "b": [b"\0\0", b"a"],
        "u": [2**63 + 1, 0],
    }


def test_what_no_tensor_holds_is_refused(tmp_path):
    write(path := tmp_path / "t.parquet", {"id": [1, 2], "n": [1, None]})
    table = fsmount.open(path)
    with pytest.raises(fsmount.UsageError, match="column 'n' has nulls"):
        table.to_tensorflow(2)
    with pytest.raises(fsmount.UsageError, match="column 'n' has nulls"):
        table.to_tensorflow(1)  # although the first batch has none
    with pytest.raises(tf.errors.OpError, match=r"column 'x' was .*int64.* but is now .*float64"):
        list(table.to_tensorflow(1, transform=lambda row: {"x": [1, 1.5][row["id"] - 1]}))
    with pytest.raises(fsmount.UsageError, match="gives no batch"):
        table.to_tensorflow(3, drop_last=True)
