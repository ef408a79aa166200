"""OME-Zarr 0.1 to 0.6: what the attributes of Zarr groups say about the arrays in them."""
