"""What metadata means beyond its format's own rules: OME, CF, xarray, N5 and Petastorm."""
