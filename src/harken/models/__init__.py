"""Floor 5: whole models, with their losses and decoding."""
