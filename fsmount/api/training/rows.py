"""The ways to iterate that tables and mixtures share."""

import abc
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

from fsmount.api.session import import_extra
from fsmount.api.training.feed import Epochs, Feed, FeedOptions, epoch_numbers
from fsmount.api.training.values import Batch, Row
from fsmount.store.runtime.engine import MIB

if TYPE_CHECKING:
    from fsmount.api.training.torch_dataset import TorchDataset

_BYTES_PER_TASK = 2 * MIB
_MOST_ROWS_PER_TASK = 1024
_MOST_DECODED_ROWS_PER_TASK = 128


class RowSource(Epochs):
    """The options of every method here:

    - `shuffle=False`, `seed=0`: epoch `e` has the order of the view `shuffle_{seed + e}`.
    - `transform=None`: a function from a row to a row, called in the threads.
    - `decode=True`: images and ndarrays become arrays, rather than stay bytes.
    - `threads`: how many decode at once.
    - `rank=0`, `ranks=1`: this process's share of each epoch.
    """

    @abc.abstractmethod
    def _bytes_per_row(self) -> int: ...

    def __iter__(self) -> Iterator[Row]:
        return self.rows()

    def rows(
        self, *, epochs: int | range | None = 1, **options: Unpack[FeedOptions]
    ) -> Iterator[Row]:
        """Each row as a dict. `epochs` is how many, which ones, or None for no end."""
        decodes = options.get("decode", True) and self._decodings()
        most = _MOST_DECODED_ROWS_PER_TASK if decodes else _MOST_ROWS_PER_TASK
        size = max(1, min(most, _BYTES_PER_TASK // self._bytes_per_row()))
        return Feed(self, size, False, in_step=False, **options).rows(epoch_numbers(epochs))

    def batches(
        self,
        batch_size: int,
        *,
        epochs: int | range | None = 1,
        drop_last: bool = False,
        **options: Unpack[FeedOptions],
    ) -> Iterator[Batch]:
        """Dicts of arrays whose first axis is the row. No batch spans two epochs."""
        return Feed(self, batch_size, drop_last, **options).batches(epoch_numbers(epochs))

    def to_torch(
        self, batch_size: int, *, drop_last: bool = False, **options: Unpack[FeedOptions]
    ) -> "TorchDataset":
        """Batches of tensors, for `DataLoader(dataset, batch_size=None)`.

        `rank` and `ranks` default to those of `torch.distributed`.
        """
        import_extra("torch", "torch")
        from fsmount.api.training.torch_dataset import make_dataset

        return make_dataset(self, batch_size, drop_last, options)

    def to_tensorflow(
        self, batch_size: int, *, drop_last: bool = False, **options: Unpack[FeedOptions]
    ) -> Any:
        """A `tf.data.Dataset` of batches. Each pass over it is the next epoch."""
        import_extra("tensorflow", "tensorflow")
        from fsmount.api.training.tensorflow_dataset import make_dataset

        return make_dataset(Feed(self, batch_size, drop_last, **options))
