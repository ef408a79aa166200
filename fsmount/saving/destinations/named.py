"""What saving under a name of one's own has in common, for arrays, images and labels."""

import abc
import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fsmount.errors import ExistsError, RefusedSaveError
from fsmount.formats.layout import Content
from fsmount.formats.registry import formats_with, stated_by
from fsmount.formats.saved_file import UNNAMED, Matching, SavedArray, SavedFile
from fsmount.formats.skeleton import Form
from fsmount.formats.spool import IncompleteError, Spool
from fsmount.formats.volumes.saved import SavedVolume
from fsmount.paths.base import Source
from fsmount.saving.destinations.base import Destination, NotAnArrayError, Staged
from fsmount.saving.destinations.overlays import stage_first_overlay, stage_overlay
from fsmount.store.arrays import Array, Role
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.placement import placement_of
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.ome.image import ome_attributes
from fsmount.store.conventions.stated import Measure, Stated
from fsmount.store.kv.walking import require_listing
from fsmount.store.writing import new_outputs, outputs
from fsmount.store.writing.attributes import set_attributes
from fsmount.store.writing.designs import Design, Site
from fsmount.store.writing.kept import most_kept_bytes, read_kept, stage_kept
from fsmount.store.writing.recalibration import recalibrate
from fsmount.store.writing.transactions.transaction import Transaction
from fsmount.tree.arrays.overlays import Overlay
from fsmount.tree.outputs import HEADER, MISSTATES, notes_on


@dataclass(frozen=True)
class Plan:
    """What one of a file's arrays will be."""

    saved: SavedArray
    design: Design
    matching: Matching
    form: Form


class NamedOutput(Destination):
    def __init__(self, source: Source, key: str, name: str, suffix: str) -> None:
        self.source, self.key, self.name, self._suffix = source, key, name, suffix
        self._catalog = catalog = source.catalog
        if is_output_of(catalog, key, name):
            series = new_outputs.series_of(catalog, key)
            self.changes = frozenset().union(*(array.origin.sources for _, array in series))

    def stage(self, spool: Spool, transaction: Transaction, as_read: Content | None) -> Staged:
        with unless_no_array():
            file = formats_with("parse")[self._suffix](spool)
            if any(0 in saved.shape or not saved.dtype.itemsize for saved in file.series):
                raise RefusedSaveError("it holds no values")
        for saved in file.series:
            saved.require_values()
        catalog, (folder, _, stem) = self._catalog, self.key.rpartition("/")
        catalog.refresh()
        listing = require_listing(catalog.store, folder)
        # A folder without a dataset may be one that another save is making: the commit will tell.
        # Nor is this asked twice, or a save that set out to create would remove the other's work.
        exists = stem in listing.folders and catalog.node(self.key) is not None
        if stem in listing.files or (exists and outputs.saved_name(catalog, self.key) != self.name):
            raise ExistsError(f"{stem} has been made by someone else")
        staged = self._stage(file, transaction, stated_by(as_read) if as_read else None, exists)
        outputs.stage_record(transaction, catalog, self.key, self.name)
        return staged

    @abc.abstractmethod
    def _stage(
        self, file: SavedFile, transaction: Transaction, as_read: Stated | None, exists: bool
    ) -> Staged:
        """Raises `NotAnArrayError` only before staging anything: the transaction is used on."""

    def _site(self, version: int, exists: bool) -> Site:
        return Site(self._catalog, self.key, version, outputs.new_marks(self.name), exists)

    def _stage_whole(
        self,
        transaction: Transaction,
        site: Site,
        file: SavedFile,
        plans: Sequence[Plan],
        as_read: Stated | None,
    ) -> Staged:
        """The file is all of the output, and is kept so that it can be shown again."""
        catalog, designs = self._catalog, [plan.design for plan in plans]
        series, forms = [plan.saved for plan in plans], [plan.form for plan in plans]
        with unless_no_array():
            exact = file.exact_skeleton(series, forms)
            skeleton = exact or file.equivalent_skeleton(series, forms)
        annotations = series[0].stated.annotations or {}
        notes = notes_on([design.array for design in designs], Overlay(annotations))
        header = skeleton.encode(notes | ({MISSTATES: True} if _misstates(plans[0]) else {}))
        if len(header) > most_kept_bytes(catalog):
            raise NotAnArrayError("it has more beside its values than this store can keep")

        existing = (
            new_outputs.arrays_that_suit(catalog, self.key, designs) if site.is_taken else None
        )
        arrays = existing or [design.array for design in designs]
        placement = placement_of(arrays[0])
        assert placement
        path, marks = placement.array_path, arrays[0].description.marks
        if existing:
            for plan, array in zip(plans, existing, strict=True):
                _restate(transaction, catalog, plan, array, as_read if len(plans) == 1 else None)
            stage_overlay(transaction, catalog, arrays[0], annotations, as_read)
        else:
            new_outputs.stage_nodes(transaction, site, designs)
            stage_first_overlay(transaction, catalog, arrays[0], annotations, site.version)
        kept = read_kept(catalog, path, marks, HEADER) if existing else None
        if kept is None or kept.data != header:
            stage_kept(transaction, catalog, path, HEADER, header)
        for plan, array in zip(plans, arrays, strict=True):
            plan.saved.stage(array, plan.form, transaction)
        return Staged(arrays[0], exact.layout(arrays) if exact else None)


def is_output_of(catalog: Catalog, key: str, name: str) -> bool:
    """Raises if a file of another name made it."""
    folder, _, stem = key.rpartition("/")
    listing = catalog.list(folder)
    found = outputs.saved_name(catalog, key) if listing is None or stem in listing.folders else None
    if found not in (None, name):
        raise ExistsError(f"{stem} was made by saving {found}; remove that, or take another name")
    return found is not None


@contextlib.contextmanager
def unless_no_array() -> Iterator[None]:
    try:
        yield
    except IncompleteError:
        raise
    except RefusedSaveError as error:
        raise NotAnArrayError(str(error)) from None


def _misstates(plan: Plan) -> bool:
    """Labels have their image's calibration, whatever the file says.

    A TIFF can state none, but whoever reads a volume takes it to have some voxel size.
    """
    saved, description = plan.saved, plan.design.array.description
    is_volume = isinstance(saved, SavedVolume)
    for own, at in plan.matching.items() if description.is_label else ():
        axis = description.axes[at]
        stated, ours = saved.stated.calibration.get(saved.letters[own]), Measure.of(axis)
        if axis.role is not Role.SPACE or not (stated or is_volume):
            continue
        stated = stated or Measure()
        # The origin of a turned scan counts along another direction.
        has_origin = (is_volume or stated.origin is not None) and not axis.direction
        if not stated.has_step_of(ours) or (has_origin and not stated.has_origin_of(ours)):
            return True
    return False


def _restate(
    transaction: Transaction, catalog: Catalog, plan: Plan, array: Array, as_read: Stated | None
) -> None:
    """Give `array` the design's metadata, but for what the writer left as it had read it."""
    stated, designed = plan.saved.stated, plan.design.array
    axes = list(designed.description.axes)
    for own, at in plan.matching.items() if as_read and not array.description.is_label else ():
        assert as_read
        letter = plan.saved.letters[own].replace(UNNAMED, "Z")
        now, before = (each.calibration.get(letter, Measure()) for each in (stated, as_read))
        stored = array.description.axes[at]
        if now.is_like(before) and not Measure.of(stored).is_like(Measure.of(axes[at])):
            axes[at] = stored
    recalibrate(transaction, catalog, designed.path, axes)
    if isinstance(designed, MultiscaleImage) and isinstance(array, MultiscaleImage):
        field = (*["ome"] * ("ome" in array.group.attributes), "omero")
        if not (as_read and as_read.channels == stated.channels and stated.channels):
            omero = ome_attributes(designed.group).get("omero")
            set_attributes(transaction, catalog, designed.path, {field: omero})
