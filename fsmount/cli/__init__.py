"""The `fsmount` command, the helpers for mount(8), and the demo."""
