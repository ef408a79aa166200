"""NetCDF."""
