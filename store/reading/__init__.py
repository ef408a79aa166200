"""Reading an array in the order of a file."""
