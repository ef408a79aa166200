"""ome-zarr-py, which napari reads with."""

from tests.support.needs import require


def read_with_ome_zarr(store):
    """The image, and then its labels."""
    try:
        from ome_zarr.io import ZarrLocation
        from ome_zarr.reader import Reader
    except ImportError:
        require(False, "ome-zarr")
    return [node for node in Reader(ZarrLocation(store))() if node.data]
