"""Arrays over arrays. All are lazy, and any can be stacked on any other."""
