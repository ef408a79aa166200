import numpy as np

def snappy_elements(data: memoryview, enough: int, /) -> tuple[int, int]:
    """The bytes that whole elements take, and those that they give. Stops once past `enough`."""

def byte_array_ends(data: memoryview, ends: np.ndarray, /) -> int:
    """Fills `ends`, of int64, with where each value ends. Gives how many it has set."""

def decode_runs(
    data: memoryview, width: int, target: np.ndarray, left: int, value: int, /
) -> tuple[int, int, int, int]:
    """Fills `target`, of uint32. Gives bytes used, numbers set, and the next `left` and `value`.

    Those two describe a run that is under way. They start at 0, and a packed run's value is -1.
    """
