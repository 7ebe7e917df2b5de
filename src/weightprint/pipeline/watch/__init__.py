"""Keeping the catalogue current with its sources and a watch list."""
