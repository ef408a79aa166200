"""ImageJ's TIFF and OME-TIFF."""
