"""What to mount, and how: options and mount files."""
