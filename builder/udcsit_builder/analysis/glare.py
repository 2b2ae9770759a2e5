"""Detection of glare: the smooth, broad glow in the excess light around a light source."""

import cv2
import numpy as np

from udcsit_datasets.image.filters import apply_gaussian_blur, apply_soft_threshold

from .excess_light import ExcessLight
from .planes import compute_distance_transform, compute_quantile, dilate_mask, resize_bilinear, scale_distances

# Thresholds on the excess light.
_GLARE_THRESHOLD = 0.05
_STRONG_GLARE_THRESHOLD = 0.15
_REGION_THRESHOLD = 0.04
"""A region is a connected component of the glow above this threshold."""
_TAIL_THRESHOLD = 0.006

_SHADING_ERROR = 0.03
"""The relative error of the fitted shading, which must not count as glare on a bright surface."""
_RING_LEVEL_WEIGHT = 0.1
"""The fraction of the inner ring's level that counts as a tail, since the tails of adjacent regions form a plateau."""
_RING_QUANTILE = 0.25
"""A low quantile ignores the rays and streaks that cross a ring."""
_MIN_RING_SAMPLE_COUNT = 8
_SUBSAMPLING = np.s_[1::3, 1::3]
"""The pixels at which the weights are computed, since they vary slowly."""

# Lengths, in px at `ANALYSIS_LENGTH`.
_GLARE_RADIUS = 34
_RING_DISTANCES = (7, 19)
_RING_WIDTH = 4
_RAY_REMOVAL_KERNEL = np.ones((7, 7), np.uint8)
"""A structuring element that is wider than a ray of shimmer."""


def detect_glare(excess: ExcessLight, is_bright: np.ndarray) -> np.ndarray:
    """Return the (H, W) coverage of glare. `is_bright` marks the pixels where the GT may show a light source."""
    glow = _remove_rays(excess.light - _SHADING_ERROR * excess.scene, is_bright)
    coverage = apply_soft_threshold(glow, _GLARE_THRESHOLD) * ~is_bright
    if not coverage.any():
        return coverage

    # Weak glare far from any light source is nonuniform haze. Strong glare has a source, possibly outside the frame.
    is_source = dilate_mask(is_bright | (glow > _STRONG_GLARE_THRESHOLD), 1)
    source_weights = (2 - compute_distance_transform(is_source[_SUBSAMPLING]) / _GLARE_RADIUS).clip(0, 1)
    tail_weights = _compute_tail_weights(excess.crop(_SUBSAMPLING), glow[_SUBSAMPLING] > _REGION_THRESHOLD)
    return coverage * resize_bilinear(source_weights * tail_weights, coverage.shape)


def _remove_rays(light: np.ndarray, is_bright: np.ndarray) -> np.ndarray:
    """Remove the rays and thin lines from (H, W) `light`, with a morphological opening that ignores `is_bright`."""
    eroded = cv2.erode(np.where(is_bright, np.float32(1), light), _RAY_REMOVAL_KERNEL)
    eroded[is_bright] = 0
    return apply_gaussian_blur(cv2.dilate(eroded, _RAY_REMOVAL_KERNEL), 1.5)


def _compute_tail_weights(excess: ExcessLight, is_region: np.ndarray) -> np.ndarray:
    """Return the (H, W) weight, from 0 to 1, with which the nearest connected component of `is_region` has a tail.

    Dense rays and wide streaks also form a glow, but it ends abruptly, whereas glare keeps decaying outside its region.
    The tail is the difference between two rings around the region, which cancels an offset in the excess light. Its
    sign is negative beside a brighter region. A region whose rings have too few valid pixels has the weight 1.
    """
    distance, labels = cv2.distanceTransformWithLabels((~is_region).view(np.uint8), cv2.DIST_L2, 5)
    distance = scale_distances(distance)
    ring_levels = np.full((len(_RING_DISTANCES), labels.max() + 1), np.nan, np.float32)
    for levels, ring_distance in zip(ring_levels, _RING_DISTANCES, strict=True):
        is_on_ring = (np.abs(distance - ring_distance) <= _RING_WIDTH / 2) & excess.is_valid
        ring_labels = labels[is_on_ring]
        ring_light = excess.light[is_on_ring]
        for label in np.flatnonzero(np.bincount(ring_labels) >= _MIN_RING_SAMPLE_COUNT):
            levels[label] = compute_quantile(ring_light[ring_labels == label], _RING_QUANTILE)
    inner_levels, outer_levels = ring_levels
    tails = np.abs(inner_levels - outer_levels) + _RING_LEVEL_WEIGHT * np.maximum(inner_levels, 0)
    weights = np.where(np.isnan(tails), 1, apply_soft_threshold(tails, _TAIL_THRESHOLD))
    return weights.take(labels)
