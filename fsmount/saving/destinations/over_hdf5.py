"""Saving a whole HDF5 file over data.h5."""

import contextlib
import math
from collections.abc import Mapping
from typing import Any

from fsmount.errors import RefusedSaveError
from fsmount.formats.attributes import as_json
from fsmount.formats.h5.file import LABELS, SIZES
from fsmount.formats.h5.saved import SavedHdf5
from fsmount.formats.hyperstack import as_hyperstack
from fsmount.formats.layout import Content, NotOfferedError
from fsmount.formats.saved_file import Matching, SavedFile
from fsmount.formats.spool import Spool
from fsmount.saving.destinations.base import Staged
from fsmount.saving.destinations.calibration import stage_calibration
from fsmount.saving.destinations.over_files import OverFile
from fsmount.store.arrays import Role, cf
from fsmount.store.arrays.description import MARK_PREFIX
from fsmount.store.arrays.placement import placement_of
from fsmount.store.conventions import volumes
from fsmount.store.conventions.stated import Measure, Stated
from fsmount.store.writing.attributes import set_attributes
from fsmount.store.writing.transactions.transaction import Transaction

_OF_MEANING = (*cf.PACKING, *cf.MISSING, *cf.VALID, "dimension_units", "_ARRAY_DIMENSIONS")


class OverHdf5(OverFile):
    def check(self, spool: Spool, written: range) -> None:
        """HDF5 writes its header last, and can crash if a write fails."""

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        if self._is_like_ours(spool):
            return super().stage(spool, transaction, as_read)
        saved, array = SavedHdf5(spool, self.file.array.engine), self._array
        saved.require_values()
        form = saved.form(array, matching := saved.matching(array))
        saved.stage(array, form, transaction)
        if saved.attributes.keys() - {LABELS}:
            self._stage_attributes(transaction, saved, matching, as_read)
        return Staged(self.file.array, SavedFile(saved).shown_from(saved, array, form))

    def _is_like_ours(self, spool: Spool) -> bool:
        (header,) = self.file.layout.headers
        return spool.read(0, len(header)) == header

    def _stage_attributes(
        self, transaction: Transaction, saved: SavedHdf5, matching: Matching, read: Content | None
    ) -> None:
        """Those that its writer changed. One that it leaves out stays."""
        if not isinstance(read, Spool):
            read = saved.spool.beside()
            read.write(0, self.file.layout.headers[0])
            read.truncate(self.file.layout.size)
        view, before = self.file.array, SavedHdf5(read, self.file.array.engine).attributes
        changed = {
            name: value
            for name, value in saved.attributes.items()
            if name != LABELS and (name not in before or as_json(value) != as_json(before[name]))
        }
        if (sizes := changed.pop(SIZES, None)) is not None:
            self._stage_sizes(transaction, sizes, matching)
        fixed = (*_OF_MEANING, *volumes.layout_among(changed))
        if odd := [name for name in changed if name in fixed or name.startswith(MARK_PREFIX)]:
            raise RefusedSaveError(f"it changes {odd[0]}, which says what the whole array means")
        if changed:
            if (placement := placement_of(view)) is None:
                raise RefusedSaveError(f"the view has no place for its {', '.join(changed)}")
            changes: Mapping[tuple[str, ...], Any] = {(n,): value for n, value in changed.items()}
            set_attributes(transaction, self.source.catalog, placement.array_path, changes)

    def _stage_sizes(self, transaction: Transaction, sizes: Any, matching: Matching) -> None:
        """A plane's begin with one for the axis that it lacks."""
        view, roles = self.file.array, {}
        space = [at for at in matching.values() if view.description.axes[at].role is Role.SPACE]
        with contextlib.suppress(NotOfferedError):
            roles = {at: role for role, at in as_hyperstack(view).positions.items()}
        is_usable = isinstance(sizes, list) and len(sizes) in (len(space), max(3, len(space)))
        is_usable = is_usable and all(type(n) in (int, float) and 0 < n < math.inf for n in sizes)
        if not (is_usable and roles.keys() >= {*space}):
            raise RefusedSaveError(f"its {SIZES} is not one size for each of up to three axes")
        pairs = zip(space[::-1], sizes[::-1], strict=False)
        stated = Stated({roles[at]: Measure(size, "um") for at, size in pairs})
        stage_calibration(transaction, self.source.catalog, view, stated, None)
