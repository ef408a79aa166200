"""What mount(8) and umount(8) run. Installed scripts name these modules, so they cannot move."""
