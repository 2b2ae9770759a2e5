"""Detection of shimmer: the fine rays and ripples in the excess light near a light source.

A compact light source has rays, which vary along the tangent. Along a tube or the edge of a window, the rays merge into
ripples, which vary along the radius. Glare does neither.
"""

import cv2
import numpy as np

from udcsit_datasets.image.filters import apply_gaussian_blur, apply_soft_threshold, compute_local_mean

from .excess_light import ExcessLight
from .planes import dilate_mask, find_bounding_box
from .streaks import SHIMMER_RADIUS, Streaks

# Thresholds on gradients, in units of `ExcessLight.tolerance` per px.
_RAY_THRESHOLD = 0.7
_RIPPLE_THRESHOLD = 0.15
_MAX_STRENGTH = 3
"""In units of those thresholds. It limits the effect of one pixel on its neighbors."""

# Thresholds on the excess light. Detail without it is the residue of the scene's texture.
_MIN_RAY_LIGHT = 0.005
_MIN_RIPPLE_LIGHT = 0.03

_MIN_DENSITY = 0.25
"""Shimmer covers at least this fraction of the surroundings of its light source, unlike an isolated line."""
_DENSITY_RADIUS = 14
_DENSITY_WINDOW_SIZE = 23
_STRENGTH_WINDOW_SIZE = 5
_RIPPLE_SIGMA = 1.2


def detect_shimmer(excess: ExcessLight, source_distance: np.ndarray, streaks: Streaks) -> np.ndarray:
    """Return the (H, W) coverage of shimmer. `source_distance` is each pixel's (H, W) distance to a light source."""
    coverage = np.zeros_like(source_distance)
    is_near_source = source_distance < SHIMMER_RADIUS
    if is_near_source.any():
        window = find_bounding_box(is_near_source)
        coverage[window] = _compute_coverage(
            excess.crop(window), source_distance[window], streaks.is_on_path[window], streaks.is_ambiguous[window]
        )
    return coverage


def _compute_coverage(
    excess: ExcessLight, source_distance: np.ndarray, is_on_streak: np.ndarray, is_ambiguous: np.ndarray
) -> np.ndarray:
    """Return the coverage of shimmer in an (H, W) window of the frame. The two masks are those of `Streaks`."""
    smooth_light = apply_gaussian_blur(excess.light, 1.5)
    radial_y, radial_x = _compute_gradients(apply_gaussian_blur(source_distance, 1.5))
    is_excluded = ~excess.is_valid | (source_distance <= 1) | is_on_streak
    is_measurable = ~dilate_mask(is_excluded, 1)

    gradient_y, gradient_x = _compute_gradients(excess.light - smooth_light)
    rays = np.abs(gradient_y * radial_x - gradient_x * radial_y) / (_RAY_THRESHOLD * excess.tolerance)
    ray_strength = _compute_masked_mean(np.minimum(rays, _MAX_STRENGTH), is_measurable)

    ripples = _measure_ripples(excess.light, radial_y, radial_x) / (_RIPPLE_THRESHOLD * excess.tolerance)
    ripple_strength = _compute_masked_mean(np.minimum(ripples, _MAX_STRENGTH), ~dilate_mask(is_excluded, 3))
    ripple_strength *= apply_soft_threshold(smooth_light, _MIN_RIPPLE_LIGHT)

    coverage = apply_soft_threshold(np.maximum(ray_strength, ripple_strength), 1)
    coverage *= apply_soft_threshold(smooth_light, _MIN_RAY_LIGHT)
    coverage *= (source_distance < SHIMMER_RADIUS) & excess.is_valid

    is_near_line = dilate_mask(is_on_streak | is_ambiguous, 2)
    is_surrounding = (source_distance < _DENSITY_RADIUS) & is_measurable & ~is_near_line
    density = _compute_masked_mean(np.minimum(2 * coverage, 1), is_surrounding, _DENSITY_WINDOW_SIZE)
    return coverage * apply_soft_threshold(density, _MIN_DENSITY)


def _measure_ripples(light: np.ndarray, radial_y: np.ndarray, radial_x: np.ndarray) -> np.ndarray:
    """Return the absolute radial gradient of the ripples in the (H, W) excess `light`.

    The logarithm of glare is nearly quadratic over a few px, so two passes of a high-pass filter remove it.
    """
    level = np.maximum(light, 0) + _MIN_RIPPLE_LIGHT
    log_ripples = cv2.log(level)
    for _ in range(2):
        log_ripples -= apply_gaussian_blur(log_ripples, _RIPPLE_SIGMA)
    gradient_y, gradient_x = _compute_gradients(log_ripples, is_smoothed=True)
    return np.abs(gradient_y * radial_y + gradient_x * radial_x) * level


def _compute_masked_mean(values: np.ndarray, mask: np.ndarray, window_size: int = _STRENGTH_WINDOW_SIZE) -> np.ndarray:
    """Compute the local mean of (H, W) `values` over the true pixels of `mask`. It tends to 0 where those are few."""
    weights = mask.astype(np.float32)
    return compute_local_mean(values * weights, window_size) / (compute_local_mean(weights, window_size) + 0.15)


def _compute_gradients(plane: np.ndarray, is_smoothed: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Compute the central differences of an (H, W) plane along y and x, optionally smoothed along the other axis."""
    kernel_size, scale = (3, 1 / 8) if is_smoothed else (1, 1 / 2)
    gradient_y = cv2.Sobel(plane, -1, 0, 1, ksize=kernel_size, scale=scale)
    gradient_x = cv2.Sobel(plane, -1, 1, 0, ksize=kernel_size, scale=scale)
    return gradient_y, gradient_x
