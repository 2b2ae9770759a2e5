"""The implementations of the `udcsit` commands, one module per command, callable from Python."""
