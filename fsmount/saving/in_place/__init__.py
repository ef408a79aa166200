"""Files that are written in place."""
