"""`relabel` without a mount, against NumPy."""

import pickle

import numpy as np
import pytest

import fsmount
from tests.support.saving import create


@pytest.mark.parametrize(
    ("count", "dtype"), [(0, "u1"), (255, "u1"), (256, "u2"), (65535, "u2"), (65536, "f4")]
)
def test_the_labels_rise_in_the_smallest_type(tmp_path, count, dtype):
    random = np.random.default_rng(count)
    ids = np.sort(random.choice(1 << 62, count, replace=False) - (1 << 61))
    labels = random.permutation(np.arange(70_000) % (count + 1)).reshape(7, 100, 100)
    create(tmp_path, None, np.insert(ids, 0, 0)[labels], chunks=(4, 64, 64))
    view = fsmount.open(tmp_path, "relabel")
    assert view.dtype == dtype
    np.testing.assert_array_equal(view.read(), labels)
    np.testing.assert_array_equal(view.ids[1:], ids)


@pytest.mark.parametrize("how", ["opened", "viewed"])
def test_an_array_keeps_the_numbering_that_it_was_opened_with(tmp_path, how):
    stored = create(tmp_path, None, np.array([0, 10**17, 2**63, 2**63 + 1], "u8"), chunks=(2,))
    view = fsmount.open(tmp_path, "relabel" * (how == "opened"), writable=True)
    view = view.view("relabel" * (how == "viewed"))
    view[1] = 2
    view[0] = 3
    assert stored[...].tolist() == [2**63 + 1, 2**63, 2**63, 2**63 + 1]
    assert view.read().tolist() == [3, 2, 2, 3]
    assert fsmount.open(tmp_path, "relabel").read().tolist() == [2, 1, 1, 2]
    with pytest.raises(fsmount.Error, match="stands for no id"):
        view[0] = 4
    with pytest.raises(fsmount.Error, match="ids have changed"):
        pickle.loads(pickle.dumps(view))[0] = 1
    fsmount.open(tmp_path, writable=True)[0] = 5
    with pytest.raises(fsmount.Error, match="the id 5 has been written since"):
        view.read()


def test_more_ids_than_the_budget_holds_are_refused_with_a_crop(tmp_path):
    create(tmp_path, None, np.arange(400_000, dtype="u8").reshape(4, -1), chunks=(1, 50_000))
    with pytest.raises(fsmount.Error, match=r"more than 65,536 ids; try a crop") as refusal:
        fsmount.open(tmp_path, "relabel", memory="64M")
    assert fsmount.open(tmp_path, str(refusal.value).split()[-1], memory="64M").dtype == "u2"


@pytest.mark.parametrize(
    ("view", "reason"), [("as_float32/relabel", "float32"), ("relabel/relabel", "labels already")]
)
def test_what_has_no_ids_is_refused(tmp_path, view, reason):
    create(tmp_path, None, np.arange(4), chunks=(2,))
    with pytest.raises(fsmount.Error, match=reason):
        fsmount.open(tmp_path, view)
