"""Floor 4: running models step by step."""
