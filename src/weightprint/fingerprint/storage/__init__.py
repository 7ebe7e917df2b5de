"""A fingerprint as files: a manifest, and the part files that hold its sketches."""
