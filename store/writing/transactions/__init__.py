"""Writes: staged as element patches, journalled, then applied by compare-and-swap."""
