"""Verdicts: fingerprints in, lineage out. Nothing here reads a source or the store."""

LINEAGE_VERSION = 4
"""Stored with each pair, so that a release with other rules knows what to work out again."""
