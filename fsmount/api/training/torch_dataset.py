"""Batches for PyTorch, shared out over ranks and DataLoader workers."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from fsmount.api.errors import UsageError
from fsmount.api.training.feed import Epochs, Feed, FeedOptions, whole_number
from fsmount.api.training.values import numeric

CHECKPOINT_VERSION = 1
_EPOCH, _SKIPPED, _LANES = range(3)


def make_dataset(
    source: Epochs, batch_size: int, drop_last: bool, options: FeedOptions
) -> "TorchDataset":
    if len(named := options.keys() & {"rank", "ranks"}) == 1:
        raise UsageError("give both rank and ranks, or neither")
    rank, ranks = _place_in_group()
    defaults = FeedOptions(rank=rank, ranks=ranks, threads=1)  # the loader's workers are the pool
    feed = Feed(source, batch_size, drop_last, **(defaults | options))
    feed.decoder.settle(in_batches=feed.transform is None)
    return TorchDataset(feed, not named)


def _place_in_group() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


class TorchDataset(IterableDataset):  # type: ignore[misc]
    """What `to_torch` returns. Its length is the batches in an epoch, the same on every rank."""

    def __init__(self, feed: Feed, follows_group: bool) -> None:
        self._feed = feed
        self._follows_group = follows_group
        # Shared, so that persistent workers see a new epoch and we see how many there are.
        self._position = torch.tensor([0, 0, 1]).share_memory_()

    def __len__(self) -> int:
        return self._feed.steps

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._check_group()
        worker = get_worker_info()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        epoch, skipped, lanes = self._position.tolist()
        if not skipped:  # a resumed epoch keeps the order that it began with
            self._position[_LANES] = lanes = workers
        steps = range(skipped + number, len(self), workers)
        batches = self._feed.some_batches(epoch, steps, lanes)
        return ({name: _convert(values) for name, values in batch.items()} for batch in batches)

    def __getstate__(self) -> dict[str, Any]:
        self._check_group()  # a spawned worker cannot see the group
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._position.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Call before each pass. Naming the epoch that `resume` restored keeps its place."""
        if whole_number("epoch", epoch, 0) != self._position[_EPOCH]:
            self._position[_EPOCH], self._position[_SKIPPED] = epoch, 0

    def checkpoint(self, batches: int) -> dict[str, int]:
        """The place after this many batches of the current pass. It is the same on every rank.

        Workers run ahead, so only the training loop can count them.
        """
        epoch, skipped, lanes = self._position.tolist()
        if (done := skipped + whole_number("batches", batches, 0)) > len(self):
            raise UsageError(f"this pass has {len(self) - skipped} batches, not {batches}")
        place = {"epoch": epoch, "batches": done, "lanes": lanes}
        return {"version": CHECKPOINT_VERSION, **place, **self._settings()}

    def resume(self, checkpoint: Mapping[str, int]) -> None:
        """Have the next pass give the rest of that epoch, with any number of workers."""
        for name, value in {"version": CHECKPOINT_VERSION, **self._settings()}.items():
            if checkpoint.get(name) != value:
                saved = checkpoint.get(name)
                raise UsageError(f"the checkpoint has {name} {saved}, but the dataset has {value}")
        least = {"epoch": 0, "batches": 0, "lanes": 1}
        place = [whole_number(name, checkpoint.get(name), least[name]) for name in least]
        if place[_SKIPPED] > len(self):
            raise UsageError(f"the checkpoint is past the end of an epoch of {len(self)} batches")
        self._position[:] = torch.tensor(place)

    def _check_group(self) -> None:
        rank, ranks = _place_in_group()
        is_another = (rank, ranks) != (self._feed.rank, self._feed.ranks)
        if self._follows_group and ranks > 1 and is_another:
            raise UsageError(
                "the ranks would read the same rows: call to_torch in each rank after "
                "init_process_group, or give it rank and ranks"
            )

    def _settings(self) -> dict[str, int]:
        names = ("batch_size", "drop_last", "shuffle", "seed", "ranks")
        return {"rows": len(self._feed.source), **{n: getattr(self._feed, n) for n in names}}


def _convert(values: np.ndarray) -> Any:
    numbers = numeric(values)
    return list(values) if numbers is None else torch.from_numpy(numbers)
