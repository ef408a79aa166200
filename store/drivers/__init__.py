"""Stored formats, a folder each."""
