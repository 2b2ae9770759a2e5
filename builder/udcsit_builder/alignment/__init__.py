"""Registration of a pair's input against its GT. The functions take arrays and access no files."""
