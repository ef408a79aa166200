"""From the elements that a dataset stores to those that are served."""

import functools

import numpy as np

from fsmount.store.drivers.files.hdf5.facts import DatasetFacts


@functools.lru_cache(256)
def served_dtype(stored: np.dtype) -> np.dtype:
    """Records lose their gaps, which hold whatever was in their writer's memory."""
    if stored.hasobject:
        return stored
    if stored.shape:
        return np.dtype((served_dtype(stored.base), stored.shape))
    if stored.names:
        return np.dtype([(name, served_dtype(stored[name])) for name in stored.names])
    return stored.newbyteorder("<")


def as_served(stored: np.ndarray, facts: DatasetFacts) -> np.ndarray:
    values = stored.astype(served_dtype(facts.stored), copy=bool(facts.text_ends))
    for field, end in facts.text_ends:
        texts = values
        for name in field:
            texts = texts[name]
        letters = texts[..., None].view(np.uint8)
        if end == b"\0":
            letters[np.logical_or.accumulate(letters == 0, axis=-1)] = 0
        else:
            backwards = letters[..., ::-1]
            backwards[np.logical_and.accumulate(backwards == ord(end), axis=-1)] = 0
    return values
