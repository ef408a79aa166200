"""Saving into the `append/` of an xarray group adds time steps."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fsmount.errors import ForbiddenError, RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.netcdf.flushes import Flushes
from fsmount.formats.netcdf.model import legal_names
from fsmount.formats.netcdf.saved import SavedDataset
from fsmount.formats.spool import IncompleteError, Spool, UnfinishedError
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.saving.destinations.netcdf import fitting
from fsmount.saving.destinations.netcdf.fitting import Fitting, about
from fsmount.saving.destinations.netcdf.restating import is_by_cdo
from fsmount.store.arrays import Array, StoredArray, cf, everything
from fsmount.store.arrays.variables import Variables
from fsmount.store.arrays.views import index, values
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.geo import crs
from fsmount.store.conventions.geo.metadata import crs_in
from fsmount.store.conventions.labelled import alignment, coding
from fsmount.store.conventions.labelled.measures import Measure, MismatchError
from fsmount.store.conventions.xarray import open_variables
from fsmount.store.errors import ConflictError
from fsmount.store.group import Group
from fsmount.store.location import OURS, join
from fsmount.store.writing import growing
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.steps import StepsFolder, time_dimensions

_SUFFIXES = (".nc", ".nc4", ".cdf", ".netcdf")


class NewSteps(Destination):
    merges = False
    judges_empty_files = is_raced = True

    def __init__(self, folder: StepsFolder, name: str) -> None:
        if not name.lower().endswith(_SUFFIXES):
            raise ForbiddenError(f"append/ takes only NetCDF files: {', '.join(_SUFFIXES)}")
        self.source, self.changes, self._key = folder.source, folder.sources, folder.key
        self._flushes = Flushes(self.source.catalog.engine)

    def is_last_chance(self, spool: Spool, written: range) -> bool:
        return self._flushes.may_be_last(spool, written)

    def check(self, spool: Spool, written: range) -> None:
        if self.has_appended:
            raise RefusedSaveError(
                "its time steps have been appended; put later ones in a new file"
            )

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        if spool.may_grow:
            raise IncompleteError("a NetCDF file is known to be whole only once it is closed")
        catalog, key = self.source.catalog, self._key
        saved = SavedDataset(spool, catalog.engine)
        saved.require_written()
        growing.wait_for_growth(catalog, key)
        catalog.refresh()
        group = catalog.open(key)
        variables = open_variables(catalog, key, group) if isinstance(group, Group) else None
        if variables is None:
            raise ConflictError(
                "the group's variables disagree about the sizes of their dimensions"
            )
        growing.stage_claim(transaction, catalog, key)
        catalog.engine.expire(variables.sources, older_than=0)
        is_final = spool.holes_are_zeros or self._flushes.is_copy or is_by_cdo(saved.attributes, {})
        _Append(catalog, key, variables, saved).stage(transaction, is_final=is_final)
        return Staged()

    def note_committed(self) -> None:
        self.has_appended = True


class _Append:
    def __init__(self, catalog: Catalog, key: str, group: Variables, saved: SavedDataset) -> None:
        self._catalog, self._key, self._group, self._saved = catalog, key, group, saved
        # Our own files have NetCDF's spelling of any name that it forbids.
        own = {legal: name for name, legal in legal_names([*group.axes, *group.arrays]).items()}
        self._theirs = {own.get(n, n): index.with_names(a, own) for n, a in saved.arrays.items()}
        self._time = time = self._dimension()
        self._timed = [n for n, array in group.arrays.items() if time in array.description.names]

    def stage(self, transaction: Transaction, *, is_final: bool) -> None:
        self._require_our_variables()
        time, size = self._time, self._group.axes[self._time].size
        with about(time):
            steps = self._positions()
        if not steps:
            return
        for name in self._timed if self._saved.is_classic and not is_final else ():
            with about(name):  # a classic file is filled first, and Dask's writers then reopen it
                if fitting.is_all_missing(self._theirs[name]):
                    raise UnfinishedError(f"the values of {name} were never written")
        is_new = steps.start == size
        ours = {**self._group.arrays, **(self._grown(transaction, steps.stop) if is_new else {})}
        ours = index.along(ours, time, lambda array, at: index.take(array, at, steps))
        fit = Fitting(self._theirs, ours, by_cdo="CDI" in self._saved.attributes)
        self._require_same_grid(fit)
        for name in self._timed:
            with about(name):
                if is_new:
                    fit.stage(name, transaction)
                elif not fit.has_our_values(name):
                    raise MismatchError(
                        "the group has these times already, with other values; to change those, "
                        f"save the file over at_{time}_.../dataset.nc"
                    )

    def _dimension(self) -> str:
        """A forecast has several times. The one to grow is that along which the file differs."""
        ours, theirs = self._group.arrays, self._theirs
        if not (times := time_dimensions(self._group)):
            raise RefusedSaveError("the group has no time coordinate")
        if not (stated := [name for name in times if name in theirs]):
            raise IncompleteError(f"it has no coordinate {times[0]}")
        fit = Fitting(theirs, ours, by_cdo=False)

        def differs(name: str) -> bool:
            try:
                fit.align(name)
            except MismatchError:
                return True
            return False

        return next(filter(differs, stated), stated[0]) if len(stated) > 1 else stated[0]

    def _require_our_variables(self) -> None:
        ours, theirs = self._group.arrays, self._theirs
        mappings = _grid_mappings(theirs)  # we give one to a file whose group has only a CRS
        if extra := sorted(theirs.keys() - ours.keys() - mappings):
            raise RefusedSaveError(f"it has variables that the group lacks: {', '.join(extra)}")
        needed = {*self._timed}
        for described in (ours[name].description for name in self._timed):
            needed |= {axis.name for axis in described.axes if axis.coordinate}
            needed |= {name for name, each in described.companions.items() if each.shape}
        if missing := sorted((needed & ours.keys()) - theirs.keys()):
            raise IncompleteError(f"it lacks the variables {', '.join(missing)}")
        if unread := [note for note in self._group.notes if " is left out " in note]:
            raise RefusedSaveError(f"not every variable can grow, since {unread[0]}")
        if heir := _heir_of(self._catalog, self._key, self._time, depth=3):
            raise RefusedSaveError(f"{heir} shares the group's {self._time}, and would fall behind")

    def _positions(self) -> range:
        """Those of its times: after ours, or among them if it has been appended before."""
        time = self._time
        theirs, ours = self._theirs[time], self._group.arrays[time]
        if len(theirs.shape) > 1:
            raise MismatchError("it has more than one dimension")
        measure, other = Measure.of(ours.description), Measure.of(theirs.description)
        if measure.calendar and not other.units:
            raise MismatchError(f"it has no units, and the group's are {measure}")
        if 0 in theirs.shape:
            return range(0)
        stored = index.redescribe(
            converted := fitting.as_stored(theirs, ours),
            replace(ours.description, axes=converted.description.axes, companions={}),
        )
        new, is_missing = map(np.ravel, coding.read_physical(stored, everything(stored.shape)))
        if is_missing.any():
            raise MismatchError("one of its times is missing")
        if len(back := np.flatnonzero(new[1:] <= new[:-1])):
            first, second = (coding.spell(each, measure) for each in new[back[0] :][:2])
            raise MismatchError(f"its times do not rise, as {second} follows {first}")
        if ours.shape == (0,):
            return range(len(new))
        if new[0] > (old := coding.read_physical(ours, everything(ours.shape))[0]).max():
            return range(len(old), len(old) + len(new))
        if np.array_equal(old[(at := int((old == new[0]).argmax())) :][: len(new)], new):
            return range(at, at + len(new))
        first, last = (coding.spell(each, measure) for each in (new[0], old.max()))
        raise MismatchError(f"it starts at {first}, which is not after the group's last, {last}")

    def _grown(self, transaction: Transaction, size: int) -> dict[str, Array]:
        shapes = []
        for name in self._timed:
            stored = self._catalog.open_stored(join(self._key, name))
            if not isinstance(stored, StoredArray):
                raise RefusedSaveError(f"{name} belongs to a group above this one; append there")
            if stored.shape != self._group.arrays[name].shape:
                raise ConflictError(f"{stored.location} has been resized")
            axes = stored.description.axes
            shapes.append((stored, [size if a.name == self._time else a.size for a in axes]))
        grown = growing.stage_growth(transaction, self._catalog, shapes)
        return {
            name: self._as_meant(array, self._group.arrays[name])
            for name, array in zip(self._timed, grown, strict=True)
        }

    def _as_meant(self, grown: StoredArray, old: Array) -> Array:
        pairs = zip(grown.description.axes, old.description.axes, strict=True)
        axes = tuple(new if new.name == self._time else own for new, own in pairs)
        described = replace(old.description, axes=axes, companions={})
        return index.redescribe(values.with_meant_sign(grown), described)

    def _require_same_grid(self, fit: Fitting) -> None:
        group, mappings = self._group, _grid_mappings(self._group.arrays)
        fixed = [n for n in group.arrays if n in fit.saved and n not in {*self._timed, *mappings}]
        coordinates, data = (
            group.coordinates,
            group.data.keys() - fitting.bounds_among(group.arrays),
        )
        for name in sorted(fixed, key=lambda name: name not in coordinates):
            with about(f"its {name} differs from the group's"):
                if name in coordinates:
                    fit.align(name)
                elif name not in data:
                    fit.require_equal(name)
                elif not fit.has_our_values(name):
                    raise MismatchError(f"it has no {self._time}, so it must stay the same")
        for name in group.arrays.keys() & fit.saved.keys():  # no variable may name its mapping
            own, other = (crs_in(x[name].description.attributes) for x in (fit.ours, fit.saved))
            if own and other and not crs.are_same(own, other):
                raise RefusedSaveError(f"the CRS in its {name} differs from the group's")
        for name in self._timed:
            ours, theirs = group.arrays[name].description, fit.saved[name].description
            with about(name):
                shared = {*ours.names} & {*theirs.names} - {self._time}
                alignment.require_same_rotation(ours, theirs, shared)


def _grid_mappings(arrays: Mapping[str, Array]) -> set[str]:
    stated = (array.description.attributes for array in arrays.values())
    named = (name for each in stated for name in cf.named_in(each, "grid_mapping"))
    return {name for name in named if name in arrays and not arrays[name].shape}


def _heir_of(catalog: Catalog, key: str, time: str, depth: int) -> str | None:
    """A variable in a group below, which has that dimension. In a DataTree they must agree."""
    listing = catalog.list(key) if depth else None
    for name in sorted(listing.folders if listing else ()):
        path = join(key, name)
        if not name.startswith(OURS) and isinstance(group := catalog.neighbour(path), Group):
            variables = open_variables(catalog, path, group)
            if variables and time in variables.axes:
                if catalog.neighbour(join(path, time)) is None:
                    return path
            elif heir := _heir_of(catalog, path, time, depth - 1):
                return heir
    return None
