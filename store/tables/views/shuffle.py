"""A repeatable shuffle. The order that a seed gives is a promise: see docs/tables.md."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from fsmount.store.tables.table import Bounds, Table
from fsmount.store.tables.views.subsets import View

GROUPS_PER_RUN = 8


def splitmix64(state: int, count: int) -> np.ndarray:
    """The generator's first `count` outputs."""
    z = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(state)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def permutation(state: int, count: int) -> np.ndarray:
    return np.argsort(splitmix64(state, count))  # the outputs never repeat, so there are no ties


@dataclass(frozen=True)
class _Plan:
    """Our blocks have the sizes of the base's blocks, taken in the shuffled order of groups."""

    sources: np.ndarray
    """That block of the base, for each of ours."""
    runs: np.ndarray
    """The run of each of our blocks."""
    starts: np.ndarray

    @property
    def nbytes(self) -> int:
        return 3 * self.starts.nbytes


class Shuffled(View):
    def __init__(self, base: Table, seed: int) -> None:
        super().__init__(base, seed)
        self._seed = seed

    @property
    def block_count(self) -> int:
        return len(self._plan.sources)

    def rows_in(self, block: int) -> int:
        return int(self._plan.starts[block + 1] - self._plan.starts[block])

    def read(self, block: int, names: Sequence[str]) -> pa.Table:
        return self.base.take(self._base_rows(block), names)

    def stored_rows(self, block: int) -> np.ndarray:
        return self.base.stored_rows_at(self._base_rows(block))

    def group_of(self, block: int) -> int:
        return self.base.group_of(int(self._plan.sources[block]))

    def bounds(self, block: int, name: str) -> Bounds:
        run = int(self._plan.runs[block])

        def merge() -> Bounds:
            each = [self.base.bounds(source, name) for source in self._sources_of(run)]
            filled = [bounds for bounds in each if bounds.may_have_values]
            has_nulls = any(bounds.may_have_nulls for bounds in each)
            if not filled or not all(b.least is not None and b.least <= b.greatest for b in filled):
                return Bounds(has_nulls, bool(filled))
            least, greatest = min(b.least for b in filled), max(b.greatest for b in filled)
            return Bounds(has_nulls, True, least, greatest)

        return self.remember(("bounds", run, name), merge)

    @property
    def _plan(self) -> _Plan:
        return self.remember("plan", self._make_plan)

    def _make_plan(self) -> _Plan:
        sizes = np.diff(self.base.starts())
        filled = np.flatnonzero(sizes).tolist()
        groups = [list(blocks) for _, blocks in itertools.groupby(filled, self.base.group_of)]
        shuffled = [groups[number] for number in permutation(self._state(0), len(groups))]
        sources = np.array([block for blocks in shuffled for block in blocks], np.int64)
        runs = [place // GROUPS_PER_RUN for place, blocks in enumerate(shuffled) for _ in blocks]
        return _Plan(sources, np.array(runs, np.int64), np.cumsum([0, *sizes[sources]]))

    def _base_rows(self, block: int) -> np.ndarray:
        plan, run = self._plan, int(self._plan.runs[block])
        rows = self.engine.cache.get((self.key, "run", run), lambda: self._rows_of(run))
        start = plan.starts[block] - plan.starts[np.searchsorted(plan.runs, run)]
        return rows[start : start + self.rows_in(block)]

    def _rows_of(self, run: int) -> np.ndarray:
        starts = self.base.starts()
        rows = np.concatenate([np.arange(*starts[b : b + 2]) for b in self._sources_of(run)])
        return rows[permutation(self._state(1 + run), len(rows))]

    def _sources_of(self, run: int) -> list[int]:
        first, stop = np.searchsorted(self._plan.runs, [run, run + 1])
        return self._plan.sources[first:stop].tolist()

    def _state(self, number: int) -> int:
        return int(splitmix64(self._seed, number + 1)[-1])
