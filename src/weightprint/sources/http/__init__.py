"""Files on a web server, read by range requests."""
