"""Files as sources: HDF5, NetCDF, TIFF and others, whose chunks are ranges of their bytes."""
