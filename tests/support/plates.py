"""Plates of two rows and three columns, whose metadata ome-zarr-py writes."""

import zarr
from ome_zarr.format import FormatV04
from ome_zarr.writer import write_plate_metadata, write_well_metadata

from tests.support import volumes
from tests.support.saving import noise

SHAPE = (2, 6, 8)


def write_field(path, values, stains=("DAPI", "GFP"), **settings):
    levels = [values, values[:, ::2, ::2]]
    group = volumes.ome_image(path, levels, "cyx", version=2, chunk=8, **settings)
    group.attrs["omero"] = {"channels": [{"label": stain} for stain in stains]}
    return values


def write_plate(root, fields, shape=SHAPE, **stated):
    """`fields` counts them by well. Gives their values, by path."""
    plate, values = zarr.create_group(root, zarr_format=2), {}
    write_plate_metadata(plate, ["A", "B"], ["1", "2", "3"], [*fields], FormatV04(), **stated)
    for well, count in fields.items():
        write_well_metadata(plate.require_group(well), [*map(str, range(count))], FormatV04())
        for path in (f"{well}/{number}" for number in range(count)):
            values[path] = write_field(root / path, noise(shape, seed=len(values)))
    return values
