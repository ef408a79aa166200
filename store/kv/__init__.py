"""Bytes with versions. Each client library is imported on first use, to keep mounting quick."""
