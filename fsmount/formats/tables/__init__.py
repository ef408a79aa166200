"""The file formats of tables. Each renders rows a piece at a time."""
