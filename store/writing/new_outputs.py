"""Making an output, or making it again in the place of an earlier one."""

from collections.abc import Collection, Sequence

from fsmount.store.arrays import Array, StoredArray
from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.arrays.placement import lies_over
from fsmount.store.catalog import Catalog
from fsmount.store.conventions import orientation
from fsmount.store.conventions.ome import stating
from fsmount.store.conventions.ome.members import LABELS
from fsmount.store.drivers.zarr import documents as zarr
from fsmount.store.group import Group
from fsmount.store.location import KEPT, OURS, join
from fsmount.store.writing import new_labels, outputs
from fsmount.store.writing.attributes import format_of
from fsmount.store.writing.designs import Design, Site
from fsmount.store.writing.new_nodes import consolidated_below, put_new_nodes
from fsmount.store.writing.recalibration import recalibrate_labels
from fsmount.store.writing.transactions.transaction import Transaction

_SERIES_LAYOUT = {"bioformats2raw.layout": 3}
_FROM_A_GEOTIFF = (
    *("proj:wkt2", "spatial:transform", "grid_mapping", "missing_value"),
    *("scale_factor", "add_offset", "scales", "offsets", "units", "long_name"),
)
_FROM_A_VOLUME = ("nrrd_header", "nifti_header", "mrc_header")


def series_of(catalog: Catalog, key: str) -> list[tuple[str, Array]]:
    """An output's arrays and images, with their paths: itself, or its members 0, 1, ..."""
    if isinstance(dataset := catalog.open(key), Array):
        return [(key, dataset)]
    found: list[tuple[str, Array]] = []
    while isinstance(member := catalog.open(path := join(key, str(len(found)))), Array):
        if outputs.saved_name(catalog, path):  # saved there later, by itself
            break
        found.append((path, member))
    return found


def arrays_that_suit(catalog: Catalog, key: str, designs: Sequence[Design]) -> list[Array] | None:
    """The output's own, if values can be written into them instead of into the designs'."""

    def essence(path: str, array: Array) -> object:
        described, is_image = array.description, isinstance(array, MultiscaleImage)
        names = described.names if is_image or described.names_are_stated else None
        meaning = [described.attributes.get(name) for name in _FROM_A_GEOTIFF + _FROM_A_VOLUME]
        meaning.append(described.marks.get(orientation.MARK))
        return path, is_image, array.shape, array.dtype, names, meaning

    series = series_of(catalog, key)
    if [essence(*each) for each in series] != [essence(d.array.path, d.array) for d in designs]:
        return None
    return None if any(array.why_read_only() for _, array in series) else [a for _, a in series]


def stage_nodes(transaction: Transaction, site: Site, designs: Sequence[Design]) -> None:
    """In the place of any output that is there. Several designs are the members of a group."""
    catalog, key = site.catalog, site.path
    nodes = {path: documents for design in designs for path, documents in design.nodes.items()}
    if key not in nodes:
        are_images = all(isinstance(design.array, MultiscaleImage) for design in designs)
        stated = stating.as_attributes(site.version, _SERIES_LAYOUT) if are_images else {}
        nodes[key] = zarr.group_documents(site.version, stated | dict(site.marks))
    if site.is_taken:
        _clear(transaction, catalog, key, [a.path for design in designs for a in design.stored])
        for design in designs:
            if isinstance(design.array, MultiscaleImage):
                _review_labels(transaction, site, design.array)
    put_new_nodes(transaction, catalog, nodes)
    for design in designs:
        for array in design.stored:
            transaction.create(array)


def _clear(transaction: Transaction, catalog: Catalog, key: str, arrays: Collection[str]) -> None:
    made, _ = _made_by_save(catalog, key, arrays)
    for each in made:
        transaction.remove(catalog.store, each)
    copies = consolidated_below(catalog, key)
    starts = tuple(f"{each}/" for each in made)
    outputs.drop_copies(
        transaction, catalog, [c for c in copies if f"{join(*c)}/".startswith(starts)]
    )


def _made_by_save(catalog: Catalog, path: str, arrays: Collection[str]) -> tuple[list[str], bool]:
    """The keys to remove, and whether anything stays: what was put there since is someone's work.

    Labels cannot stay in a folder that one of the new `arrays` will have for its chunks.
    """
    listing, node = catalog.list(path), catalog.node(path)
    assert listing is not None
    names, inner = {*listing.files, *listing.folders}, []
    if isinstance(node, StoredArray):
        own = {name for name in names if name == KEPT or not name.startswith(OURS)}
    elif isinstance(node, Group):
        is_taken = f"{path}/".startswith(tuple(f"{array}/" for array in arrays))
        own = names & {*node.own_files, *[LABELS] * is_taken}
        if isinstance(image := catalog.open(path), MultiscaleImage):
            inner = [join(path, level) for level in image.level_paths]
        else:
            inner = [member for member, _ in series_of(catalog, path)]
    else:
        own = set()
    made = [join(path, name) for name in sorted(own)]
    stays = bool({join(path, name) for name in names - own} - {*inner})
    for member in inner:
        below, stays_below = _made_by_save(catalog, member, arrays)
        made, stays = made + below, stays or stays_below
    return (made if stays else [path]), stays


def _review_labels(transaction: Transaction, site: Site, image: MultiscaleImage) -> None:
    """Labels that no longer fit stay, but leave the list from which viewers lay them over it."""
    catalog, levels = site.catalog, (image, *image.coarser_levels())
    old = catalog.open(image.path)
    for labels in new_labels.label_images(catalog, image.path):
        if not any(lies_over(labels, level) for level in levels):
            new_labels.unregister(transaction, catalog, labels.path)
        elif format_of(labels.group) == f"zarr{site.version}":
            new_labels.register(transaction, catalog, site.version, labels.path)
    if isinstance(old, MultiscaleImage) and old.description.names == image.description.names:
        recalibrate_labels(transaction, catalog, image.path, old, image.description.axes)
