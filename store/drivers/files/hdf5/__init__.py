"""HDF5 and NetCDF-4 files, and the pyramids that Imaris and BigDataViewer keep in them."""
