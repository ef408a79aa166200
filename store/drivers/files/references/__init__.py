"""The references of kerchunk and VirtualiZarr: Zarr whose chunks lie in other files."""
