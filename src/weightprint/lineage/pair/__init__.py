"""Two models: whether they are related, how far apart they are, and which came first."""
