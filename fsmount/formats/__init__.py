"""File formats: from a description to a layout, and from saved bytes to an array."""
