"""Using what `state_dir` remembers of commits: their log, undoing them, and the past."""
