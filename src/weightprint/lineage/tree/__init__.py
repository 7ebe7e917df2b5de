"""Many models: their families, the parent of each, and merges."""
