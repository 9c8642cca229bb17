"""Floor 2: attention, positions, convolution, feed-forward layers and norms."""
