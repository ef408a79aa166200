"""Each kind of coordinate, with how people write its values and where those lie on an axis."""
