"""Bayer geometry, filters and visualization."""
