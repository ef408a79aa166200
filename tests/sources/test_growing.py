"""Growing arrays in a commit, with a rival at the worst moment."""

import numpy as np
import pytest
import zarr

from fsmount.store.arrays import Patch
from fsmount.store.drivers.registry import open_catalog
from fsmount.store.errors import ConflictError
from fsmount.store.kv.base import StoreOptions
from fsmount.store.kv.opening import open_store
from fsmount.store.writing import growing
from fsmount.store.writing.transactions.committer import Committer
from fsmount.store.writing.transactions.journal import Journal
from fsmount.store.writing.transactions.transaction import Transaction


def test_a_rival_who_adds_as_much_after_our_plan_keeps_it(tmp_path, engine, monkeypatch):
    zarr.open_group(tmp_path).create_array("time", data=np.arange(2), chunks=(3,))

    def append(values):
        (store := open_store(str(tmp_path), StoreOptions())).allow_writes(single_writer=False)
        catalog = open_catalog(store, engine)
        with Transaction(engine) as transaction:
            shapes = [(catalog.open_stored("time"), [4])]
            growing.stage_claim(transaction, catalog, "")
            (grown,) = growing.stage_growth(transaction, catalog, shapes)
            grown.write(transaction, (range(2, 4),), Patch(np.array(values)))
            Committer(engine).commit(transaction)

    def seal_after_the_rival(journal):
        monkeypatch.undo()
        append([8, 9])
        journal.seal()

    monkeypatch.setattr(Journal, "seal", seal_after_the_rival)
    with pytest.raises(ConflictError):
        append([5, 6])
    assert zarr.open_array(tmp_path / "time")[:].tolist() == [0, 1, 8, 9]
    assert not growing.is_growing(
        open_catalog(open_store(str(tmp_path), StoreOptions()), engine), ""
    )
