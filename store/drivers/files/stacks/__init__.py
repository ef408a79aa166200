"""A folder of files as one dataset, its `stack/`."""
