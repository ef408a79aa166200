"""A small table of drawn shapes, each with its label: enough to train a classifier on."""

import io
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

EDGE = 32
_PARTS, _ROWS_PER_PART, _ROWS_PER_GROUP = 4, 500, 100
# Each measure is below 1 inside its shape.
_MEASURES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "circle": np.hypot,
    "cross": lambda y, x: np.maximum(np.maximum(abs(y), abs(x)), 3 * np.minimum(abs(y), abs(x))),
    "square": lambda y, x: 1.15 * np.maximum(abs(y), abs(x)),
    "triangle": lambda y, x: np.maximum(1.2 * y, 2 * abs(x) - y),
}


def write(folder: Path) -> None:
    folder.mkdir(parents=True)
    random = np.random.default_rng(0)
    for part in range(_PARTS):
        labels = random.choice(list(_MEASURES), _ROWS_PER_PART).tolist()
        sizes = random.uniform(7, 12, _ROWS_PER_PART).round(1).astype(np.float32)
        rows = {
            "id": part * _ROWS_PER_PART + np.arange(_ROWS_PER_PART),
            "image": [_draw(*shape, random) for shape in zip(labels, sizes, strict=True)],
            "label": labels,
            "size": sizes,
        }
        path = folder / f"part-{part}.parquet"
        pq.write_table(pa.table(rows), path, row_group_size=_ROWS_PER_GROUP)


def _draw(label: str, size: float, random: np.random.Generator) -> bytes:
    y, x = (np.mgrid[:EDGE, :EDGE] - (EDGE - 1) / 2 - random.uniform(-3, 3, (2, 1, 1))) / size
    cover = np.clip((1 - _MEASURES[label](y, x)) * size + 0.5, 0, 1)
    pixels = 30 + cover * random.uniform(120, 200) + random.normal(0, 6, cover.shape)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
