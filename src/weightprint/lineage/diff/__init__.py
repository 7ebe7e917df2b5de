"""What changed between two related models, by tensor, head and row."""
