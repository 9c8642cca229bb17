"""What training draws and batches."""
