"""Fitting into Linux: the helpers of mount(8) and umount(8), systemd units, the man page."""
