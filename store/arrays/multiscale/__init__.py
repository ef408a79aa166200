"""Images that are stored at several resolutions."""
