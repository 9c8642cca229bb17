"""Blocks, which take modules, and encoders, which take sizes."""
