"""One module for each sub-command, holding a click command of the same name."""
