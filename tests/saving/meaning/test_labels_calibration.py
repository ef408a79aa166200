"""A new pixel size moves an image's labels only if their own figures mean something."""

import pytest

from tests.support import volumes
from tests.support.staging import Saver, as_imagej_tiff

VALUES = volumes.noise((8, 6), "uint16")


@pytest.mark.parametrize(
    ("step", "scale", "unit", "expected"),
    [
        (1, 1, None, (1, None)),
        (1, 1, "micrometer", (1, "micrometer")),
        (1, 0.5, None, (0.25, "micrometer")),
        (1, 500, "nanometer", (0.25, "micrometer")),
        (2, 1, None, (0.5, "micrometer")),
    ],
)
def test_labels_get_a_true_size_or_keep_theirs(engine, tmp_path, step, scale, unit, expected):
    volumes.ome_image(tmp_path / "a", [VALUES], "yx")
    axes = [{"name": name, "type": "space"} | ({"unit": unit} if unit else {}) for name in "yx"]
    labels = [VALUES[::step, ::step].copy()]
    volumes.ome_image(tmp_path / "a/labels/cells", labels, "yx", scales=[[scale] * 2], axes=axes)
    saver = Saver(tmp_path, engine)
    saver.save("a/data.tif", as_imagej_tiff(VALUES, "YX", 0.25))
    assert saver.axes("a/labels/cells") == dict.fromkeys("yx", (*expected, 0))
