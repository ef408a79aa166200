"""NetCDF files that are saved over `data.nc` and `dataset.nc`, or into `append/`."""
