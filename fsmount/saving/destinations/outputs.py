"""Which names, in which folders, make an output."""

from fsmount.errors import ForbiddenError
from fsmount.paths.base import Source, ViewLabelsPath
from fsmount.paths.stored import GroupPath
from fsmount.saving.destinations.labels import LabelOutput
from fsmount.saving.destinations.named import NamedOutput, is_output_of
from fsmount.saving.destinations.new_arrays import ArrayOutput
from fsmount.store.conventions.ome.members import holds_elements
from fsmount.store.errors import MetadataError
from fsmount.store.location import OURS, join
from fsmount.store.writing.new_labels import image_labelled_by
from fsmount.store.writing.outputs import split_name
from fsmount.store.writing.transactions.amendments import CLAIM
from fsmount.tree.folders import DatasetFolder
from fsmount.tree.groups import NETCDF
from fsmount.tree.nodes import Folder

# A dataset of such a name would be taken for a format's metadata, or hide a file of ours.
_RESERVED = frozenset(
    {"zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata", "attributes.json"}
    | {"info.json", NETCDF}
)


def output_in(folder: Folder, name: str) -> NamedOutput | None:
    """What saving `name` there means, if it is a new or existing array, image or label image.

    Raises `ExistsError` if a file with another suffix has made that dataset.
    """
    path, parts = folder.path if isinstance(folder, DatasetFolder) else None, split_name(name)
    if parts is None or not isinstance(path, GroupPath | ViewLabelsPath):
        return None
    (stem, suffix), source = parts, path.source
    parent = path.key if isinstance(path, GroupPath) else path.stored_key
    if stem in _RESERVED or stem.startswith(OURS) or not _is_available(source, parent, stem, name):
        return None
    if reason := source.catalog.store.why_read_only(parent):
        raise ForbiddenError(reason)
    if isinstance(path, ViewLabelsPath):
        if path.placement.repeats:
            raise ForbiddenError("the view repeats an index")
        return LabelOutput(source, join(parent, stem), name, suffix, path.of)
    kind = LabelOutput if image_labelled_by(source.catalog, parent) else ArrayOutput
    return kind(source, join(parent, stem), name, suffix)


def _is_available(source: Source, parent: str, stem: str, name: str) -> bool:
    catalog, key = source.catalog, join(parent, stem)
    listing = catalog.list(parent)
    if is_output_of(catalog, key, name) or listing is None:
        return True
    if holds_elements(catalog, parent):  # SpatialData could not read an image of ours there
        return False
    if stem not in listing.folders:
        return stem not in listing.files
    try:
        dataset = catalog.open(key)
    except MetadataError:
        return False
    if dataset is None:  # a plain folder, unless another save is making the dataset just now
        inside = catalog.list(key)
        return inside is None or CLAIM in inside.files or not (inside.files or inside.folders)
    return False
