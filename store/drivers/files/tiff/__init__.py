"""The TIFF family, which tifffile parses. The saving side reads its metadata here too."""
