import json

import numpy as np
import pytest
import zarr

from tests.support import corpus
from tests.support.needs import IS_LONG

pytestmark = corpus.needs_corpus
ARRAYS = corpus.entries("zarr2", "zarr3")


@pytest.mark.parametrize("entry", [e for e in ARRAYS if e["sha256"]], ids=corpus.name_of)
def test_numbers_have_their_published_hash(corpus_mount, entry):
    values = np.load(corpus_mount / corpus.name_of(entry) / "data.npy")
    assert (list(values.shape), values.dtype.name) == (entry["shape"], entry["dtype"])
    assert corpus.sha256(values) == entry["sha256"]


@pytest.mark.parametrize("entry", [e for e in ARRAYS if not e["sha256"]], ids=corpus.name_of)
def test_strings_and_times_are_served_where_npy_needs_no_pickle(corpus_mount, entry):
    folder = corpus_mount / corpus.name_of(entry)
    if entry["dtype"] == "StringDType()":
        listed = {path.name for path in folder.iterdir()} - {"data.csv"}
        assert listed == {"info.json", "data.nc", "views"}
        refusal = json.loads((folder / "info.json").read_text())["not_offered"]["data.npy"]
        assert "pickle" in refusal["reason"]
    else:
        expected = zarr.open_array(corpus.ROOT / corpus.name_of(entry), mode="r")[...]
        np.testing.assert_array_equal(np.load(folder / "data.npy"), expected)


@pytest.mark.parametrize("family", ["zarr2", "zarr3"])
def test_every_listed_file_has_the_size_that_stat_gives(corpus_mount, family):
    arrays = [corpus.name_of(entry) for entry in corpus.entries(family)][:: 1 if IS_LONG else 12]
    files = [path for name in arrays for path in (corpus_mount / name).rglob("*") if path.is_file()]
    assert len(files) > 3 * len(arrays)
    for path in files:
        assert len(path.read_bytes()) == path.stat().st_size, path
