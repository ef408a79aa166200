"""Changing stores: by transactions, or in bulk for a dataset that nobody sees yet."""
