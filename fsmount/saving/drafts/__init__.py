"""Files that are saved whole."""
