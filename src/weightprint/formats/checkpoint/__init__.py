"""From the files of a source to one checkpoint: which files, their headers, their side files."""
