"""An image's `labels/`, and its list of the label images in it."""

from fsmount.store.arrays.multiscale.image import MultiscaleImage
from fsmount.store.catalog import Catalog
from fsmount.store.conventions.ome import stating
from fsmount.store.conventions.ome.image import ome_attributes
from fsmount.store.conventions.ome.members import LABELS, labelled_image, named_paths, takes_labels
from fsmount.store.drivers.zarr import documents as zarr
from fsmount.store.errors import MetadataError
from fsmount.store.group import Group
from fsmount.store.location import OURS, join
from fsmount.store.writing.new_nodes import amend_node
from fsmount.store.writing.transactions.amendments import JsonEdit
from fsmount.store.writing.transactions.transaction import Transaction


def image_labelled_by(catalog: Catalog, folder: str) -> MultiscaleImage | None:
    """The image whose `labels/` this folder is."""
    parent, _, name = folder.rpartition("/")
    image = catalog.open(parent) if name == LABELS else None
    return image if isinstance(image, MultiscaleImage) and takes_labels(image) else None


def image_above(catalog: Catalog, path: str) -> MultiscaleImage | None:
    """The image that has the array at `path` for a level."""
    for above, _, level in catalog.groups_above(path):
        image = catalog.open(above)
        if isinstance(image, MultiscaleImage) and level in image.level_paths:
            return image
    return None


def label_names(catalog: Catalog, image_path: str) -> list[str]:
    """Those that the list names, and then any others."""
    listing, group = catalog.list(folder := join(image_path, LABELS)), catalog.neighbour(folder)
    names = [*dict.fromkeys(named_paths(group))] if isinstance(group, Group) else []
    others = (listing.folders if listing else set()) - {name.partition("/")[0] for name in names}
    return names + sorted(name for name in others if not name.startswith(OURS))


def label_images(catalog: Catalog, image_path: str) -> list[MultiscaleImage]:
    """Those that can be read, whether the list names them or not."""
    paths = (join(join(image_path, LABELS), name) for name in label_names(catalog, image_path))
    found = (catalog.open(path) for path in paths if catalog.neighbour(path))
    return [each for each in found if isinstance(each, MultiscaleImage)]


def register(transaction: Transaction, catalog: Catalog, version: int, path: str) -> None:
    """List it in `labels/`, to which others may be adding their own."""
    folder, _, name = path.rpartition("/")
    if name in listed(catalog, folder):
        return
    ((file, blank),) = zarr.group_documents(version).items()
    edits: list[JsonEdit] = [("default", [], blank)]
    if version == 2:
        amend_node(transaction, catalog, folder, file, edits)
        file, edits = ".zattrs", [("default", [], {}), ("include", [LABELS], name)]
    else:
        stamp = stating.as_attributes(3, {}, labelled_image(catalog, folder))["ome"]
        edits += [
            ("default", ["attributes"], {}),
            ("default", ["attributes", "ome"], stamp),
            ("include", ["attributes", "ome", LABELS], name),
        ]
    if present := catalog.document(folder, file):  # a consolidated copy may not have it yet
        edits[0] = "default", [], present.content
    amend_node(transaction, catalog, folder, file, edits)


def unregister(transaction: Transaction, catalog: Catalog, path: str) -> None:
    folder, _, name = path.rpartition("/")
    group = catalog.node(folder)
    if isinstance(group, Group) and name in listed(catalog, folder):
        file, field = ".zattrs", [*["ome"] * ("ome" in group.attributes), LABELS]
        if group.format == "zarr3":
            file, field = "zarr.json", ["attributes", *field]
        amend_node(transaction, catalog, folder, file, [("exclude", field, name)])


def listed(catalog: Catalog, folder: str) -> list[object]:
    group = catalog.node(folder)
    names = ome_attributes(group).get(LABELS, []) if isinstance(group, Group) else []
    if not isinstance(names, list):
        raise MetadataError(f"{catalog.store.describe(folder)} has no proper list of labels")
    return names
