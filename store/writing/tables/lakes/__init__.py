"""Appending to Delta and Iceberg tables. Their libraries make each commit."""
