"""Running models step by step."""
