"""What a mount's README.txt suggests: finding a few datasets, and paths to try on each."""
