"""Selection of patch locations: a pair, and a window of its frames."""
