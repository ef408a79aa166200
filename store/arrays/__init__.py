"""Arrays: their descriptions, selections and chunk grids, and the views over them."""
