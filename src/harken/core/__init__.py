"""Floor 0: packed batches, windows, and the way every module is called."""
