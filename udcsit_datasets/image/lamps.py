"""The clipped light sources of a GT frame, and the features from which their lost energy is predicted.

Light is linear (3, H, W) RGB, scaled so that the white level is 1.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from .filters import bin_pixels, compute_bin_factor, compute_local_mean

MAX_THUMBNAIL_LENGTH = 512
"""Lamps are described, and a display is fitted, on frames that are binned to at most this length, in px."""

_CLIPPING_RAMP = (0.9, 0.99)
"""A value counts as partly clipped between these fractions of its clipping level."""
# Filter sizes, as fractions of the frame's longer side.
_DENSITY_WINDOWS = (0.007, 0.016, 0.034, 0.07, 0.14)
_SURROUND_WINDOWS = (0.02, 0.047, 0.137)
_SURFACE_WINDOWS = (0.034, 0.07)
_SURFACE_LEVEL = 0.7
"""A pixel above this fraction of a clipping level is part of a bright surface, unless all its colors are clipped."""

FEATURE_COUNT = len(_DENSITY_WINDOWS) + len(_SURROUND_WINDOWS) + len(_SURFACE_WINDOWS) + 10


@dataclass(frozen=True)
class Lamps:
    """The N thumbnail pixels that contain clipped light. A lamp is a connected group of them.

    Attributes:
        bin_factor: The side of a thumbnail pixel, in frame pixels.
        thumbnail_shape: The thumbnail's (height, width).
        pixel_indices: (N,) indices into the flattened thumbnail.
        clipped_fractions: (N,) means of `compute_clipping_mask` over each pixel.
        lamp_indices: (N,) indices of the lamp that each pixel belongs to.
        features: (N, `FEATURE_COUNT`) predictors of the logarithm of each pixel's lost energy. The first is 1.
        log_scene_color: (3,) logarithms of the frame's mean color, relative to its green.
    """

    bin_factor: int
    thumbnail_shape: tuple[int, int]
    pixel_indices: np.ndarray
    clipped_fractions: np.ndarray
    lamp_indices: np.ndarray
    features: np.ndarray
    log_scene_color: np.ndarray

    @property
    def lamp_count(self) -> int:
        """The number of lamps."""
        return int(self.lamp_indices.max(initial=-1)) + 1

    def compute_lost_light(self, energies: np.ndarray, clipping_mask: np.ndarray) -> np.ndarray:
        """Return the (3, H, W) light that clipping removed, from the (3, N) `energies` and the frame's (H, W) mask."""
        height, width = self.thumbnail_shape
        thumbnail = np.zeros((3, height * width), np.float32)
        thumbnail[:, self.pixel_indices] = energies
        rows, columns = np.nonzero(clipping_mask)
        thumbnail_rows = np.minimum(rows // self.bin_factor, height - 1)
        thumbnail_columns = np.minimum(columns // self.bin_factor, width - 1)
        light = np.zeros((3, *clipping_mask.shape), np.float32)
        light[:, rows, columns] = (
            thumbnail[:, thumbnail_rows * width + thumbnail_columns] * clipping_mask[rows, columns]
        )
        return light


def bin_channels(light: np.ndarray, bin_factor: int) -> np.ndarray:
    """Return the means of `bin_factor`×`bin_factor` blocks of a (C, H, W) array."""
    return np.stack([bin_pixels(plane, bin_factor) for plane in light])


def compute_clipping_mask(light: np.ndarray, clip_levels: np.ndarray) -> np.ndarray:
    """Return, for each value of `light`, the degree from 0 to 1 to which it has reached its color's clipping level."""
    start, stop = _CLIPPING_RAMP
    mask = light * (1 / ((stop - start) * clip_levels))[:, None, None].astype(np.float32)
    mask -= start / (stop - start)
    return mask.clip(0, 1, out=mask)


def find_lamps(light: np.ndarray, clip_levels: np.ndarray, color_masks: np.ndarray) -> Lamps:
    """Find and describe the lamps in `light`, given the (3, H, W) result of `compute_clipping_mask`."""
    bin_factor = compute_bin_factor(light.shape, MAX_THUMBNAIL_LENGTH)
    thumbnail = bin_channels(light, bin_factor)
    color_fractions = bin_channels(color_masks, bin_factor)
    fractions = color_fractions.mean(axis=0)
    is_lamp = fractions > 0
    _, labels = cv2.connectedComponents(is_lamp.view(np.uint8))
    lamp_indices = labels[is_lamp].astype(np.int64) - 1
    mean_color = thumbnail.mean(axis=(1, 2)) + 1e-4
    return Lamps(
        bin_factor=bin_factor,
        thumbnail_shape=fractions.shape,
        pixel_indices=np.flatnonzero(is_lamp),
        clipped_fractions=fractions[is_lamp],
        lamp_indices=lamp_indices,
        features=_compute_features(thumbnail, clip_levels, color_fractions, lamp_indices),
        log_scene_color=np.log(mean_color / mean_color[1]),
    )


def _compute_features(
    thumbnail: np.ndarray, clip_levels: np.ndarray, color_fractions: np.ndarray, lamp_indices: np.ndarray
) -> np.ndarray:
    """Describe each lamp pixel by its clipping, its neighborhood, its position and the frame's exposure.

    A bright lamp is clipped in every color and blooms into its surround. A reflection is lower in the frame. A lit wall
    stays near the clipping level over a large area, and has lost little light.
    """
    fractions = color_fractions.mean(axis=0)
    is_lamp = fractions > 0
    height, width = is_lamp.shape
    rows, columns = np.nonzero(is_lamp)
    green = thumbnail[1]

    def get_window_size(window_fraction: float) -> int:
        return round(window_fraction * max(height, width)) | 1  # `| 1` makes it odd.

    def sample_local_mean(plane: np.ndarray, window_fraction: float) -> np.ndarray:
        return compute_local_mean(plane, get_window_size(window_fraction))[is_lamp].clip(0)

    is_bright = (thumbnail > _SURFACE_LEVEL * clip_levels[:, None, None]).any(axis=0)
    is_surface = (is_bright & (color_fractions.min(axis=0) < 0.95)).astype(np.float32)
    surface_windows = [get_window_size(window) for window in _SURFACE_WINDOWS]
    surface_densities = [compute_local_mean(is_surface, window_size) for window_size in surface_windows]
    nearby_surface = cv2.dilate(surface_densities[0], np.ones((surface_windows[1],) * 2))
    is_surround = (~is_lamp).astype(np.float32)
    surround_levels = [
        sample_local_mean(green * is_surround, window) / (sample_local_mean(is_surround, window) + 0.01)
        for window in _SURROUND_WINDOWS
    ]
    lamp_areas = np.bincount(lamp_indices, fractions[is_lamp]) / max(height, width) ** 2
    features = [
        1,
        np.log(fractions[is_lamp] + 1e-3),
        color_fractions[:, is_lamp].min(axis=0),
        color_fractions[1][is_lamp],
        *(np.log(sample_local_mean(fractions, window) + 1e-3) for window in _DENSITY_WINDOWS),
        *(np.log(level + 0.01) for level in surround_levels),
        *(density[is_lamp].clip(0) ** 2 for density in surface_densities),
        nearby_surface[is_lamp] ** 4,
        np.log(lamp_areas[lamp_indices] + 5e-6),
        np.log(green.mean() + 1e-3),
        np.log(fractions.mean() + 1e-3),
        rows / height,
        np.abs(columns / width - 0.5),
    ]
    return np.stack([np.broadcast_to(feature, rows.shape) for feature in features], axis=1, dtype=np.float32)
