"""Discovery and reading of source pairs in directories, archives and tables."""
