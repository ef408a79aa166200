"""Saving over `data.nc` or `dataset.nc`. Values go back by meaning, whatever the header is like."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeGuard

import numpy as np

from fsmount.errors import RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.netcdf import model as netcdf_model
from fsmount.formats.netcdf.flushes import Flushes
from fsmount.formats.netcdf.model import Model
from fsmount.formats.netcdf.saved import SavedDataset
from fsmount.formats.spool import IncompleteError, Spool, UnfinishedError
from fsmount.paths.base import Source
from fsmount.saving.destinations.base import Destination, Staged
from fsmount.saving.destinations.netcdf import fitting, restating
from fsmount.saving.destinations.netcdf.fitting import Fitting, about
from fsmount.saving.destinations.netcdf.new_variables import stage_variable
from fsmount.saving.destinations.netcdf.restating import CODING, HISTORY, REFERENCES, Author
from fsmount.store.arrays import Array, StoredArray, cf
from fsmount.store.arrays.placement import placement_of
from fsmount.store.arrays.views import index
from fsmount.store.conventions.geo.variables import GEO_TRANSFORM, geo_transform
from fsmount.store.conventions.labelled import coding
from fsmount.store.conventions.labelled.measures import Measure
from fsmount.store.conventions.xarray import open_variables
from fsmount.store.errors import ConflictError
from fsmount.store.group import Group
from fsmount.store.writing.attributes import format_of, set_attributes
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.arrays.files import ArrayFile
from fsmount.tree.groups import DatasetFile
from fsmount.tree.nodes import Node

_ELSEWHERE = "save it over a view that has these positions, or under a new name"
_NEW_NAME = "save it under a new name"


def is_netcdf(node: Node) -> TypeGuard[ArrayFile | DatasetFile]:
    """Not under `relabel`, whose labels go back through the numbering that was read."""
    if isinstance(node, ArrayFile):
        return node.suffix.rpartition(".")[2] == "nc" and node.array.origin.numbering is None
    return isinstance(node, DatasetFile)


class OverNetcdf(Destination):
    replaces_arrays = False

    def __init__(self, file: ArrayFile | DatasetFile) -> None:
        self.source, self.changes, self._file = file.source, file.sources, file
        self._flushes = Flushes(self.source.catalog.engine)

    def is_last_chance(self, spool: Spool, written: range) -> bool:
        return self._flushes.may_be_last(spool, written)

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        engine = self.source.catalog.engine
        with unless_growing(spool):
            saved = SavedDataset(spool, engine)
            before: SavedDataset | None = saved
            if as_read is not spool:
                self.source.catalog.refresh()
                before = SavedDataset(as_read, engine) if isinstance(as_read, Spool) else None
            save = _Save(self.source, self._file, saved, before)
            save.require_values(is_final=spool.holes_are_zeros or self._flushes.is_copy)
            return save.stage(transaction)


@contextlib.contextmanager
def unless_growing(spool: Spool) -> Iterator[None]:
    """A NetCDF file is a whole, smaller one whenever its program has flushed it."""
    try:
        yield
    except RefusedSaveError as error:
        if spool.may_grow and not isinstance(error, IncompleteError):
            raise IncompleteError(str(error)) from None
        raise


class _Save:
    def __init__(
        self,
        source: Source,
        file: ArrayFile | DatasetFile,
        saved: SavedDataset,
        before: SavedDataset | None,
    ) -> None:
        self._catalog, self._saved, self._before = source.catalog, saved, before
        self._file, self._model = file, self._model_of(file)
        self._served = {each.name: each for each in self._model.variables}
        self._stated = {
            name: restating.as_plain(each.attributes) for name, each in self._served.items()
        }
        self._names = {name: name for name in saved.arrays}
        """In the saved file, by ours."""
        if isinstance(file, ArrayFile):
            self._data = [own := self._model.variables[-1].name]
            others = _data_among(
                {n: a.description.attributes for n, a in saved.stored.items()}, saved.attributes
            )
            others = [n for n in others if n not in self._served and _is_no_axis(n, saved.arrays)]
            if own not in saved.arrays and len(others) == 1:
                self._names[own] = self._names.pop(others[0])
        else:
            found = _data_among(self._stated, restating.as_plain(self._model.attributes))
            self._data = [name for name in found if self._served[name].dimensions[:1] != (name,)]
        self._new = [name for name in self._names if name not in self._served]
        self._written = [name for name in self._data if name in self._names]
        self._top = before.attributes if before else restating.as_plain(self._model.attributes)
        self._author = Author.of(saved.attributes, self._top)

    def _model_of(self, file: ArrayFile | DatasetFile) -> Model:
        if isinstance(file, ArrayFile):
            return netcdf_model.of_array(file.array)
        if file.key is None:
            return netcdf_model.of_dataset(file.variables)
        # An earlier commit of this very file may have added variables.
        group = self._catalog.open(file.key)
        now = open_variables(self._catalog, file.key, group) if isinstance(group, Group) else None
        if now is None:
            raise ConflictError("the group's variables no longer fit together")
        return netcdf_model.of_dataset(now)

    def require_values(self, *, is_final: bool) -> None:
        saved = self._saved
        saved.require_written()
        is_final |= self._author.is_cdo
        # A classic file is filled with missing values first. Dask's writers then reopen it.
        for name in self._written if saved.is_classic and not is_final else ():
            with about(name):
                is_blank = fitting.is_all_missing(saved.arrays[self._names[name]])
                if is_blank and not fitting.is_all_missing(self._served[name].source):
                    raise UnfinishedError(f"the values of {name} were never written")

    def stage(self, transaction: Transaction) -> Staged:
        self._require_known_variables()
        theirs = {name: self._saved.arrays[other] for name, other in self._names.items()}
        shared = [name for name in self._served if name in theirs]
        changes = {name: self._changes(name) for name in shared}
        ours = {name: self._target(name, changes.get(name, {})) for name in self._served}
        fit = Fitting(theirs, ours, by_cdo=self._author.is_cdo)
        self._require_same_places(fit, [name for name in shared if name not in self._data])
        for name in shared:
            self._stage_attributes(transaction, name, changes[name])
        self._stage_own_attributes(transaction)
        for name in self._written:
            with about(name, _NEW_NAME):
                fit.stage(name, transaction)
        axes = {axis.name: axis for each in ours.values() for axis in each.description.axes}
        for name in self._new:
            assert isinstance(self._file, DatasetFile)
            assert self._file.key is not None
            with about(name):
                value = fit.in_our_order(self._saved.stored[name])
                stage_variable(transaction, self._catalog, self._file.key, name, value, axes)
        # Its program may reopen it. But a file that lacks a variable must not pass for the group.
        return Staged(ours[self._data[0]] if self._written == self._data != [] else None)

    def _require_known_variables(self) -> None:
        if self._new and (isinstance(self._file, ArrayFile) or self._file.key is None):
            raise RefusedSaveError(
                f"it has the new variable {self._new[0]}, which only the dataset.nc of a whole "
                f"group takes; save it there, or under a new name"
            )
        gone = [name for name in self._served if name not in self._names]
        if self._author.is_ncrename and self._new and gone:
            raise RefusedSaveError(f"{gone[0]} cannot be renamed; {_NEW_NAME}")
        if not (self._written or self._new):
            raise IncompleteError(f"it has none of the variables {', '.join(self._data)}")
        used = {axis for name in self._written for axis in self._served[name].dimensions}
        for name in sorted(used.intersection(gone)):  # xarray writes them last, if it gets so far
            if (source := self._served[name].source).shape != (1,) and placement_of(source):
                raise IncompleteError(f"it lacks the coordinate {name}, which places its values")
        if self._before and isinstance(self._file, DatasetFile):
            for name in self._written:
                if name not in self._before.arrays:
                    raise RefusedSaveError(
                        f"the group has a variable {name}, which the file lacked when its program "
                        "last read or saved it; open it again, and repeat the change"
                    )

    def _require_same_places(self, fit: Fitting, names: list[str]) -> None:
        mappings = self._grid_mappings()
        for name in sorted(names, key=lambda name: _is_no_axis(name, fit.ours)):
            with about(f"its coordinate {name} differs", _ELSEWHERE):
                if name in mappings:
                    self._require_same_rotation(name)
                elif _is_no_axis(name, fit.ours):
                    fit.require_equal(name)
                else:
                    fit.align(name)

    def _require_same_rotation(self, name: str) -> None:
        """A rotated grid has no coordinates, only its transform."""
        late = self._served[name].transform
        theirs = self._saved.stored[name].description.attributes.get(GEO_TRANSFORM)
        if late and late.grid.is_rotated and theirs and (ours := geo_transform(late.grid)):
            with contextlib.suppress(ValueError):
                found, wanted = (np.array(str(each).split(), float) for each in (theirs, ours))
                if np.allclose(found, wanted, rtol=1e-12, atol=0):
                    return
            raise RefusedSaveError(f"it lies on another rotated grid; {_ELSEWHERE}")

    def _grid_mappings(self) -> set[str]:
        named = (n for stated in self._stated.values() for n in cf.named_in(stated, "grid_mapping"))
        return {
            name for name in named if name in self._served and not self._served[name].dimensions
        }

    def _changes(self, name: str) -> dict[str, Any]:
        saved, now = self._saved.stored[self._names[name]].description, self._stated[name]
        is_data, ours = name in self._data, self._served[name].array.description
        # A CRS is compared by what it means. CDO describes coordinates in its own words.
        if name in self._grid_mappings() or (self._author.is_cdo and not is_data):
            return {}
        ignored = {*CODING, *REFERENCES}
        is_converted = Measure.of(ours).calendar or self._served[name].source.dtype.kind == "m"
        is_bounds = any(name in cf.named_in(each, *cf.BOUNDS) for each in self._stated.values())
        if is_converted or is_bounds or (not is_data and "units" in now):
            ignored |= {"units", "calendar"}
        with about(name):
            if coding.packing(saved) != coding.packing(ours):
                ignored |= {*cf.RANGES}
        read = self._before.stored if self._before else {}
        earlier = read.get(self._names[name]) or read.get(name)
        before = earlier.description.attributes if earlier else now
        found = self._author.changes(saved.attributes, before, now, ignored)
        return found | restating.new_references(saved.attributes, now, {*self._new, *self._data})

    def _target(self, name: str, changes: Mapping[str, Any]) -> Array:
        """Under the file's names for its axes, and with the attributes that it is about to have."""
        served = self._served[name]
        old = served.source.description
        array = index.with_names(
            served.source, dict(zip(old.names, served.dimensions, strict=False))
        )
        stated = {k: v for k, v in {**old.attributes, **changes}.items() if v is not None}
        described = fitting.restated(array, stated).description
        return index.redescribe(array, cf.with_missing_value(described) if changes else described)

    def _stage_attributes(
        self, transaction: Transaction, name: str, changes: Mapping[str, Any]
    ) -> None:
        if not changes:
            return
        what = f"the attribute {next(iter(changes))} of {name} has changed"
        placement = placement_of(self._served[name].source)
        base = placement.base if placement else None
        is_kept = format_of(base).startswith(("zarr", "n5"))
        if not (placement and isinstance(base, StoredArray) and is_kept):
            raise RefusedSaveError(f"{what}, and there is no place to keep it; {_NEW_NAME}")
        if not placement.is_whole:
            raise RefusedSaveError(
                f"{what}, but this view has only part of {name}; change it in the file of the "
                f"whole, or {_NEW_NAME}"
            )
        stored = restating.as_stored_attributes(changes, base.description.attributes)
        set_attributes(transaction, self._catalog, base.path, stored)

    def _stage_own_attributes(self, transaction: Transaction) -> None:
        saved, now = self._saved.attributes, restating.as_plain(self._model.attributes)
        line = restating.new_history(saved, self._top)
        ignored = {"coordinates", *[HISTORY] * bool(line), *["Conventions"] * self._author.is_cdo}
        changes = self._author.changes(saved, self._top, now, ignored)
        if isinstance(self._file, ArrayFile):
            if not self._author.is_cdo and (kept := changes.keys() - {HISTORY, "Conventions"}):
                raise RefusedSaveError(
                    f"it has the global attribute {min(kept)}, for which an array has no place; "
                    f"give it to the variable, or {_NEW_NAME}"
                )
            return
        changes |= restating.new_references(saved, now, self._new)
        if not (changes or line):
            return
        key = self._group_key(self._file)
        if key is None or not isinstance(group := self._catalog.node(key), Group):
            raise RefusedSaveError(f"there is no place for its global attributes; {_NEW_NAME}")
        if line:  # in front of what is there now, so that the lines of others stay
            changes[HISTORY] = f"{line}\n{group.attributes.get(HISTORY, '')}".rstrip("\n")
        stored = restating.as_stored_attributes(changes, group.attributes)
        set_attributes(transaction, self._catalog, key, stored)

    def _group_key(self, file: DatasetFile) -> str | None:
        """A view does not know its group, but its variables are members of that."""
        if file.key is not None:
            return file.key
        placement = placement_of(self._served[self._data[0]].source)
        return placement.base.path.rpartition("/")[0] if placement else None


def _data_among(stated: Mapping[str, Mapping[str, Any]], top: Mapping[str, Any]) -> list[str]:
    named = {name for each in (top, *stated.values()) for name in cf.named_in(each, *REFERENCES)}
    return [name for name in stated if name not in named]


def _is_no_axis(name: str, arrays: Mapping[str, Array]) -> bool:
    return arrays[name].description.names != (name,)
