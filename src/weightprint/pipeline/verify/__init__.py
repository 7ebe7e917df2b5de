"""The gate that holds a model against its parent."""
