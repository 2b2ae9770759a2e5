"""Estimation of a pair's flare maps, one for each flare type, and of its saturation map.

A map cell holds the fraction of its area that is covered, from 0 to 255. The flare types are detected in the excess
light: the part of the input that a shaded and blurred GT does not explain. Intensities are from 0 to 1.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.filters import (
    SATURATION_THRESHOLD,
    apply_gaussian_blur,
    apply_soft_threshold,
    bin_pixels,
    compute_bin_factor,
    resize_plane,
)

from .excess_light import ExcessLight, estimate_excess_light
from .glare import detect_glare
from .planes import ANALYSIS_LENGTH, compute_distance_transform, dilate_mask
from .shading import estimate_shading
from .shimmer import detect_shimmer
from .streaks import detect_streaks

MAPS_VERSION = 2
"""Increment this when the same frames would produce other maps or another contrast. A build then recomputes them."""

_MAX_THUMBNAIL_LENGTH = 600
_MIN_ANALYSIS_SIZE = 16

_BRIGHT_THRESHOLD = 0.8
"""A pixel may be part of a light source if any plane of the GT is this bright."""

# Thresholds on the amount by which the input exceeds the shaded GT.
_FLARE_THRESHOLD = 0.1
_UNSATURATED_SOURCE_THRESHOLD = 0.15
"""A bright, unsaturated pixel with less excess light than this is a white surface, not a light source."""
_FLARING_SOURCE_THRESHOLD = 0.03
"""A light source has shimmer or streaks only if the excess light beside it is this bright."""


@dataclass(frozen=True)
class FlareAnalysis:
    """The maps and the contrast of one pair."""

    maps: dict[str, np.ndarray]
    """The 2D uint8 maps, by column name."""
    contrast: float
    """The fraction of the GT's fine contrast that the input retains."""


def make_thumbnail(frame: np.ndarray, encoding: Encoding) -> np.ndarray:
    """Bin a (C, H, W) frame to at most 600 px, which suffices for maps and previews, and normalize it to 0..1."""
    bin_factor = compute_bin_factor(frame.shape, _MAX_THUMBNAIL_LENGTH)
    return encoding.normalize(np.stack([bin_pixels(plane, bin_factor) for plane in frame]))


def analyze_flare(gt: np.ndarray, lq: np.ndarray, map_shape: tuple[int, int]) -> FlareAnalysis:
    """Compute maps of `map_shape` (rows, columns), and the contrast, from an aligned pair's (C, H, W) thumbnails."""
    scale = min(1, ANALYSIS_LENGTH / max(gt.shape[1:]))
    shape = tuple(max(1, round(length * scale)) for length in gt.shape[1:])
    gt_gray = resize_plane(gt.sum(axis=0), shape) / len(gt)
    gt_max = resize_plane(gt.max(axis=0), shape)
    lq_gray = resize_plane(lq.sum(axis=0), shape) / len(lq)
    lq_max = lq.max(axis=0, keepdims=True)
    is_saturated = np.maximum(gt_max, resize_plane(lq_max[0], shape)) >= SATURATION_THRESHOLD
    shading = estimate_shading(gt_gray, lq_gray, is_saturated)
    shaded_gt = gt_gray * shading.gain

    coverages = dict.fromkeys(("glare", "shimmer", "streak"), np.zeros(shape, np.float32))
    if min(shape) >= _MIN_ANALYSIS_SIZE:
        excess = estimate_excess_light(gt_gray, lq_gray, is_saturated, shading)
        coverages = _detect_flare_types(excess, is_bright=gt_max >= _BRIGHT_THRESHOLD)
    coverages["flare"] = apply_soft_threshold(apply_gaussian_blur(lq_gray - shaded_gt, 1.0), _FLARE_THRESHOLD)

    maps = {f"{name}_map": _encode_map(coverage, map_shape) for name, coverage in coverages.items()}
    maps["saturated_map"] = compute_saturation_map(lq_max, map_shape)
    return FlareAnalysis(maps, _measure_contrast(shaded_gt, lq_gray))


def compute_saturation_map(lq: np.ndarray, map_shape: tuple[int, int]) -> np.ndarray:
    """Compute the uint8 map of `map_shape` (rows, columns) of where any plane of a (C, H, W) thumbnail is saturated."""
    is_saturated = lq.max(axis=0) >= SATURATION_THRESHOLD
    return _encode_map(is_saturated.astype(np.float32), map_shape)


def _encode_map(coverage: np.ndarray, map_shape: tuple[int, int]) -> np.ndarray:
    """Resize an (H, W) coverage from 0 to 1 to `map_shape`, and quantize it to uint8."""
    return cv2.convertScaleAbs(resize_plane(coverage, map_shape).clip(0, 1), alpha=255)


def _measure_contrast(shaded_gt: np.ndarray, lq_gray: np.ndarray) -> float:
    """Return the regression slope of the input's log detail on the GT's, for two (H, W) planes."""
    gt_log = cv2.log(shaded_gt + 0.01)
    lq_log = cv2.log(lq_gray + 0.01)
    gt_detail = gt_log - apply_gaussian_blur(gt_log, 2.0)
    lq_detail = lq_log - apply_gaussian_blur(lq_log, 2.0)
    return float(np.vdot(gt_detail, lq_detail) / (np.vdot(gt_detail, gt_detail) + 1e-6))


def _detect_flare_types(excess: ExcessLight, is_bright: np.ndarray) -> dict[str, np.ndarray]:
    """Return the (H, W) coverage of each flare type. `is_bright` marks where the GT may show a light source."""
    is_light_source = is_bright & (~excess.is_valid | (excess.light > _UNSATURATED_SOURCE_THRESHOLD))
    has_excess_light = (excess.light > _FLARING_SOURCE_THRESHOLD) & ~is_bright
    source_distance = compute_distance_transform(is_light_source & dilate_mask(has_excess_light, 4))
    streaks = detect_streaks(excess, source_distance)
    shimmer = detect_shimmer(excess, source_distance, streaks)
    return {"glare": detect_glare(excess, is_bright), "shimmer": shimmer, "streak": streaks.coverage}
