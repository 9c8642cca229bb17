"""Floor 3: blocks, which take modules, and encoders, which take sizes."""
