"""Who came from whom, on families made by real training."""
