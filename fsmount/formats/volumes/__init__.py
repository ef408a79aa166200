"""Saved NRRD, NIfTI and MRC files, whose headers are read as those of sources are."""
