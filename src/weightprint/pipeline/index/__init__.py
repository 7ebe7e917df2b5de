"""Indexing one model: plan its shards, fingerprint each, and commit the result."""
