"""mkdir in a group makes a group."""

from fsmount.errors import ForbiddenError
from fsmount.paths.stored import GroupPath
from fsmount.store.location import join
from fsmount.store.writing import new_labels, new_nodes
from fsmount.store.writing.transactions.transaction import Transaction


def stage_group(folder: GroupPath, name: str, transaction: Transaction) -> None:
    if new_labels.image_labelled_by(folder.source.catalog, folder.key):
        raise ForbiddenError("labels/ takes only label images, saved as NAME.tif or NAME.npy")
    new_nodes.create_group(transaction, folder.source.catalog, join(folder.key, name))
