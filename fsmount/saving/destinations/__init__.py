"""What a saved file becomes."""
