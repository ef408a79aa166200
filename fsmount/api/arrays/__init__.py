"""Arrays in Python."""
