"""Fitting a `DisplayModel` to aligned pairs. Arrays in, a result out, with no file access."""
