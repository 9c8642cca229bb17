"""Floor 6: from sound to words."""
