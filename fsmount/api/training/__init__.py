"""Rows and batches for training loops."""
