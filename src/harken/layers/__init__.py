"""Attention, positions, convolution, feed-forward layers and norms."""
