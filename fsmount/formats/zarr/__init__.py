"""Views as Zarr stores that are nowhere stored."""
