"""The files in a table's folder."""
