"""What needs libhdf5, and so is imported only in a parser's process."""
