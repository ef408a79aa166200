"""Making folders, and renaming and removing what saves have made."""
