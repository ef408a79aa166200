"""What `fsmount setup` installs: the helpers' scripts, systemd units and the man page."""
