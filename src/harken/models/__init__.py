"""Whole models, with their losses and decoding."""
