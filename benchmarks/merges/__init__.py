"""Merges made by mergekit from real fine-tunes, and what Weightprint says of them."""
