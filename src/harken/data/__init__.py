"""Floor 4: what training draws and batches."""
