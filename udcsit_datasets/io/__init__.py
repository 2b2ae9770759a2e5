"""Access to a dataset's files, locally and on the Hub."""
