"""The daemon, and its side of the kernel's protocol."""
