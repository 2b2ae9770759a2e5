"""The geometry of a display's point spread function (PSF): how it bends across the frame, and its three parts.

Diffraction shifts light by the same direction cosines wherever its source is. The lens maps directions to the sensor
by their tangents, so in the frame a streak is a hyperbola. Positions here are relative to the frame's center, in units
of its longer side. In those units, `curvature` is 1 / focal length², and 0 gives a shift-invariant PSF.
"""

from typing import Any

import cv2
import numpy as np

from ..labels import FLARES

_MIN_SQUARED_COSINE = 0.05
_ANGLE_COUNT = 720
# Radii, as fractions of the PSF's radius.
_STREAK_RADII = (0.15, 0.6)
"""A direction has a streak if it is brighter than the glare over this range."""
_SHIMMER_RADII = (0.15, 0.25)
"""Shimmer fades out over this range."""
_STREAK_CONTRASTS = (1.3, 1.7)
"""Over this range of its ratio to the glare, a direction changes from having no streak to having one."""


def convert_to_directions[Array: Any](x: Array, y: Array, curvature: Any) -> tuple[Array, Array]:
    """Convert positions in the frame to direction cosines, scaled so that both agree near the center."""
    scale = (1 + curvature * (x * x + y * y)).clip(_MIN_SQUARED_COSINE) ** -0.5
    return x * scale, y * scale


def convert_to_positions[Array: Any](x: Array, y: Array, curvature: Any) -> tuple[Array, Array]:
    """Invert `convert_to_directions`."""
    return convert_to_directions(x, y, -curvature)


def make_position_grid(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (height, width) x and y positions of a frame's pixel centers."""
    length = max(height, width)
    x = (np.arange(width, dtype=np.float32) - (width - 1) / 2) / length
    y = (np.arange(height, dtype=np.float32) - (height - 1) / 2) / length
    grid_x, grid_y = np.meshgrid(x, y)
    return grid_x, grid_y


def resample_at_positions(planes: np.ndarray, x: np.ndarray, y: np.ndarray, border_mode: int) -> np.ndarray:
    """Sample (C, H, W) `planes` bilinearly at the positions `x` and `y`, with one of OpenCV's border modes."""
    _, height, width = planes.shape
    length = max(height, width)
    columns = x * length + (width - 1) / 2
    rows = y * length + (height - 1) / 2
    return np.stack([cv2.remap(plane, columns, rows, cv2.INTER_LINEAR, borderMode=border_mode) for plane in planes])


def rescale_kernel(kernel: np.ndarray, scale: float) -> np.ndarray:
    """Magnify a centered (C, n, n) kernel of odd size by `scale`. The result is also centered, with the same sums."""
    if scale == 1:
        return kernel
    size = kernel.shape[-1]
    radius = int(np.ceil(size * scale / 2 - 0.5))
    edges = (np.arange(-radius, radius + 2) - 0.5) / scale + size / 2
    if scale < 1:
        # Each source pixel is divided among the output pixels in proportion to their overlap with it.
        weights = np.diff((edges[:, None] - np.arange(size)).clip(0, 1), axis=0)
    else:
        centers = (edges[:-1] + edges[1:]) / 2 - 0.5
        weights = (1 - np.abs(centers[:, None] - np.arange(size))).clip(0)
    weights = (weights / weights.sum(axis=0)).astype(np.float32)
    return weights @ kernel @ weights.T


def split_psf(psf: np.ndarray) -> dict[str, np.ndarray]:
    """Split a centered (3, n, n) PSF into a non-negative part for each of `FLARES`. The parts sum to `psf`.

    Glare is the light that is equal in all directions, including the central peak. Of the remainder, streaks are in
    the directions that stay bright far from the center, and shimmer is what else is near the center.
    """
    radius = psf.shape[-1] // 2
    polar_size = (radius, _ANGLE_COUNT)
    polar = np.stack([cv2.warpPolar(plane, polar_size, (radius, radius), radius, cv2.INTER_LINEAR) for plane in psf])
    glare_profiles = np.median(polar, axis=1)
    start, stop = (round(fraction * radius) for fraction in _STREAK_RADII)
    contrasts = polar[..., start:stop].sum(axis=0) / (glare_profiles[:, start:stop].sum(axis=0) + 1e-20)
    streak_fractions = np.interp(np.median(contrasts, axis=1), _STREAK_CONTRASTS, (0, 1))

    y, x = np.indices(psf.shape[1:], np.float32) - radius
    distances = np.hypot(y, x)
    angle_indices = np.rint(np.arctan2(y, x) / (2 * np.pi) * _ANGLE_COUNT).astype(int) % _ANGLE_COUNT
    isotropic = np.stack([np.interp(distances, np.arange(radius), profile) for profile in glare_profiles])
    excess = (psf - isotropic).clip(0)
    streak = excess * streak_fractions[angle_indices]
    shimmer = (excess - streak) * np.interp(distances / radius, _SHIMMER_RADII, (1, 0))
    glare = (psf - shimmer - streak).clip(0)
    return {name: part.astype(np.float32) for name, part in zip(FLARES, (glare, shimmer, streak), strict=True)}
