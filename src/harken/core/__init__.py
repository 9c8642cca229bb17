"""Packed batches, windows, and the way every module is called."""
