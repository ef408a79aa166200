"""The files in an array's folder."""
