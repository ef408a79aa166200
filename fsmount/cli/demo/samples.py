"""Writing the sample data."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.codecs import BloscCodec

from fsmount.cli.demo import organoid, shapes

_CHUNKS = (32, 128, 128)
_CHANNELS = {"nuclei": "00A0FF", "membranes": "FF9000"}


def create(folder: Path) -> None:
    """`folder` appears whole or not at all."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unfinished-") as scratch:
        unfinished = Path(scratch, folder.name)
        _write_organoid(unfinished / "organoid", organoid.simulate())
        shapes.write(unfinished / "shapes")
        unfinished.rename(folder)


def _write_organoid(path: Path, sample: organoid.Organoid) -> None:
    window = {"min": 0, "max": 65535, "start": 100, "end": 2500}
    channels = [
        {"label": name, "color": colour, "window": window} for name, colour in _CHANNELS.items()
    ]
    _write_image(path, sample.image, {"omero": {"channels": channels}})
    zarr.create_group(path / "labels", attributes={"ome": {"version": "0.5", "labels": ["cells"]}})
    _write_image(path / "labels/cells", sample.labels, {"image-label": {}})


def _write_image(path: Path, values: np.ndarray, extras: dict[str, Any]) -> None:
    """An OME-Zarr 0.5 image of one level."""
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    kept = slice(-values.ndim, None)
    scale = {"type": "scale", "scale": [1.0, *organoid.VOXEL_MICRONS][kept]}
    level = {"path": "0", "coordinateTransformations": [scale]}
    ome = {"version": "0.5", "multiscales": [{"axes": axes[kept], "datasets": [level]}], **extras}
    zarr.create_group(path, attributes={"ome": ome}).create_array(
        "0",
        data=values,
        chunks=(1,) * (values.ndim - 3) + _CHUNKS,
        dimension_names=[axis["name"] for axis in axes[kept]],
        compressors=BloscCodec(cname="lz4"),
    )
