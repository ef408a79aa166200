"""From a transaction to the change that each object needs. Reads stores, but writes nothing."""

import functools
from collections import defaultdict
from collections.abc import Callable

from fsmount.store.arrays import ChunkIndex
from fsmount.store.writing.transactions import changes
from fsmount.store.writing.transactions.replay import Target, reopen
from fsmount.store.writing.transactions.transaction import StagedArray, Transaction

Emit = Callable[[changes.Change, int, int], None]
"""Takes a change, the number of its target, and its order."""


def targets_of(transaction: Transaction) -> list[Target]:
    """One for each array, then one for each document."""
    arrays = (staged.array for staged in transaction.arrays.values())
    documents = [Target(doc.store, doc.key.rpartition("/")[0]) for doc in transaction.documents]
    return [Target(array.store, array.path) for array in arrays] + documents


def check_targets(transaction: Transaction, unchecked: list[Target]) -> list[Target]:
    """Our metadata may be `ttl` old, and chunks written for another encoding would be garbage."""
    targets = list(unchecked)
    for number, staged in enumerate(transaction.arrays.values()):
        if not staged.is_new:
            array = staged.array
            store = unchecked[number].store
            targets[number] = reopen(array.engine, store, array.path, array.encoding)
            array.prepare_to_write()
    return targets


def emit_changes(transaction: Transaction, targets: list[Target], emit: Emit) -> None:
    """Documents come first, as an atomic store takes chunks only for arrays that it knows."""
    for position, document in enumerate(transaction.documents):
        number = len(transaction.arrays) + position
        change = changes.prepare_document(document, targets[number].store)
        # Chunks have order 0.
        emit(change, number, position + (-len(transaction.documents) if document.is_early else 1))

    def prepare(number: int, staged: StagedArray, chunks: list[ChunkIndex]) -> None:
        array = staged.array
        with array.engine.reserve(3 * array.chunk_bytes * array.chunks_in_object(chunks[0])):
            if change := changes.prepare(transaction, staged, chunks, targets[number].store):
                emit(change, number, 0)

    for number, staged in enumerate(transaction.arrays.values()):
        by_object = defaultdict(list)
        for index in sorted(staged.pieces):
            by_object[staged.array.object_key(index)].append(index)
        work = functools.partial(prepare, number, staged)
        waits = targets[number].store.is_remote
        staged.array.engine.workers.run_all(work, list(by_object.values()), waits=waits)
