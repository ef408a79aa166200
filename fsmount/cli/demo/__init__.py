"""The sample data of `fsmount demo`, and the things to try on it."""
