"""Icechunk repositories. Recognising one must not import the library."""

ICECHUNK_BRANCH = "refs/branch.main/ref.json"
