"""Simulation of under-display camera frames. The functions take arrays and access no files."""
