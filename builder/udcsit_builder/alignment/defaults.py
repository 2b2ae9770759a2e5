"""Default arguments shared by `align` and the build settings."""

DEFAULT_MAX_SHIFT = 25
"""The largest accepted shift along each axis, in px."""
DEFAULT_LOSS_WEIGHTS = (1.0, 0.0, 1.0)
"""The weights of the pixel, amplitude and phase terms in Equation 5 of the UDC-SIT paper."""
