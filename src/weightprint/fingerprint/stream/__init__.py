"""Reading a shard's bytes through the kernel, on every core and within a memory budget."""
