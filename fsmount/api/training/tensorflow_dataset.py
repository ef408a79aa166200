"""Batches for TensorFlow."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from fsmount.api.errors import UsageError
from fsmount.api.training.feed import Feed
from fsmount.api.training.values import Batch, numeric


def make_dataset(feed: Feed) -> Any:
    """The first batch sets each column's type and shape."""
    if not feed.steps:
        raise UsageError(f"{feed.source._name()} gives no batch to take types and shapes from")
    (first,) = feed.some_batches(0, range(1), 1)
    signature = {name: _spec(values) for name, values in _converted(first).items()}
    epochs = itertools.count()

    def one_epoch() -> Iterator[Batch]:
        for batch in map(_converted, feed.batches([next(epochs)])):
            for name, values in batch.items():
                # TensorFlow would cast a column of another type without a word.
                if (spec := _spec(values)) != signature.get(name):
                    earlier = signature.get(name)
                    raise UsageError(f"column {name!r} was {earlier}, but is now {spec}")
            yield batch

    dataset = tf.data.Dataset.from_generator(one_epoch, output_signature=signature)
    return dataset.apply(tf.data.experimental.assert_cardinality(feed.steps))


def _converted(batch: Batch) -> Batch:
    return {name: _convert(name, values) for name, values in batch.items()}


def _convert(name: str, values: np.ndarray) -> np.ndarray:
    if (numbers := numeric(values)) is not None:
        return numbers
    if all(isinstance(value, str | bytes) for value in values.flat):
        return values
    raise UsageError(
        f"column {name!r} has nulls, differing shapes or values that no tensor holds; "
        "drop it with a view, or change it in a transform"
    )


def _spec(values: np.ndarray) -> Any:
    return tf.TensorSpec((None, *values.shape[1:]), tf.as_dtype(values.dtype))
