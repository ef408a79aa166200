"""mkdir in a group makes a group."""

from fsmount.errors import ForbiddenError
from fsmount.paths.shelf import MADE_AS_A_FOLDER
from fsmount.paths.stored import GroupPath
from fsmount.store.drivers.zarr.documents import group_documents
from fsmount.store.location import join
from fsmount.store.writing import new_labels, new_nodes
from fsmount.store.writing.transactions.transaction import Transaction


def stage_group(folder: GroupPath, name: str, transaction: Transaction) -> None:
    if new_labels.image_labelled_by(folder.source.catalog, folder.key):
        raise ForbiddenError("labels/ takes only label images, saved as NAME.tif or NAME.npy")
    catalog, key = folder.source.catalog, join(folder.key, name)
    new_nodes.prepare_parent(
        transaction, catalog, key, listing := new_nodes.require_free(catalog, key)
    )
    documents = group_documents(new_nodes.version_beside(listing), MADE_AS_A_FOLDER)
    new_nodes.put_new_nodes(transaction, catalog, {key: documents})
