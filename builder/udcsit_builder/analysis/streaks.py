"""Detection of streaks: long, bright lines in the excess light.

A streak is as wide as its light source, so lines are detected at three widths: thin, wide, and the band of a tube.
Lengths are in px at `ANALYSIS_LENGTH`, and `segments` are as the module of that name describes.
"""

import math
from dataclasses import dataclass

import numpy as np

from udcsit_datasets.image.filters import apply_gaussian_blur, apply_soft_threshold, bin_pixels, resize_plane

from .excess_light import ExcessLight
from .planes import ANALYSIS_LENGTH, resize_bilinear
from .ridges import MAX_AMPLITUDE, compute_ridge_response
from .segments import (
    SAMPLE_FRACTIONS,
    compute_directions,
    compute_lengths,
    detect_segments,
    extend_segments,
    rasterize_segments,
    sample_segments,
)

# Thresholds on the ridge response, in units of `ExcessLight.tolerance`.
_THIN_STREAK_THRESHOLD = 0.45
_WIDE_STREAK_THRESHOLD = 0.27
_BAND_THRESHOLD = 0.7

# Thresholds on the strength, which is the ridge response in units of the thresholds above.
_STREAK_COVERAGE_THRESHOLD = 1.7
_SOURCELESS_STREAK_THRESHOLD = 2.5
"""A line that points at no light source is a streak only above this score."""

# Lengths.
SHIMMER_RADIUS = 24
"""Shimmer lies within this distance of a light source."""
_MIN_STREAK_LENGTH = 20
_MIN_TRUNCATED_STREAK_LENGTH = 12
_MAX_SHIMMER_RAY_LENGTH = 26
_MAX_SHIMMER_EXTENT = 36
"""A line that extends farther than this from its own light source is not shimmer, even if it passes other sources."""
_MAX_SOURCE_GAP = 16
"""A line starts within this distance of its own light source, whose saturated core hides the rest."""
_MAX_SOURCE_DISTANCE = 2
"""A line points at a light source if its extension passes within this distance."""
_MAX_BEND = 0.03
"""Streaks bend, so that distance grows by this fraction of the distance from the line's midpoint."""
_MIN_BORDER_DISTANCE = 4
"""Both flanks of a line are visible only at this distance from the frame's border."""
_EDGE_SAMPLE_DISTANCE = 3

_MAX_BACKGROUND_LIGHT = 0.15
"""Somewhere along a streak, the smooth part of the excess light is below this intensity."""
_MAX_EDGE_RESIDUE = 0.1
"""The fraction of an edge's height that misalignment and model error can leave beside it as a line."""
_MAX_PARALLEL_ANGLE = math.radians(5)

# The factors by which the plane is downsampled.
_WIDE_STREAK_FACTOR = 3
_BAND_FACTOR = 4


@dataclass(frozen=True)
class Streaks:
    """The streaks of one frame. All arrays are (H, W)."""

    coverage: np.ndarray
    is_on_path: np.ndarray
    """True along each streak, and along its extension through the glare to its light source."""
    is_ambiguous: np.ndarray
    """True along the short lines that may be either rays of shimmer or truncated streaks."""


def detect_streaks(excess: ExcessLight, source_distance: np.ndarray) -> Streaks:
    """Detect the streaks in `excess`. `source_distance` is each pixel's (H, W) distance to a light source."""
    shape = source_distance.shape
    strength = _compute_streak_strength(excess)
    is_near_source = source_distance < SHIMMER_RADIUS
    # The edge of a long light source resembles a line.
    is_line = (strength > 1) & excess.is_valid & (source_distance >= _MAX_SOURCE_DISTANCE)
    distant_segments = detect_segments(is_line & ~is_near_source, _MIN_STREAK_LENGTH)
    long_segments = detect_segments(is_line, _MAX_SHIMMER_RAY_LENGTH)
    segments = _select_streaks(np.concatenate([distant_segments, long_segments]), excess, strength, source_distance)
    if not len(segments):
        return Streaks(np.zeros(shape, np.float32), np.zeros(shape, bool), np.zeros(shape, bool))

    is_on_segment = rasterize_segments(segments, shape, thickness=4, extension=3)
    is_on_extension = rasterize_segments(segments, shape, thickness=2, extension=2 * SHIMMER_RADIUS)
    is_on_path = is_on_segment | (is_on_extension & is_near_source)
    coverage = apply_soft_threshold(strength, _STREAK_COVERAGE_THRESHOLD) * (is_on_path & excess.is_valid)

    # A display gives every light source streaks in the same directions, which the frame's border may truncate.
    short_segments = detect_segments(is_line & is_near_source, _MIN_TRUNCATED_STREAK_LENGTH)
    cosines = np.abs(compute_directions(short_segments) @ compute_directions(segments).T)
    is_parallel = cosines.max(axis=1) > math.cos(_MAX_PARALLEL_ANGLE)
    has_source = np.isfinite(_measure_extents(short_segments, source_distance, SHIMMER_RADIUS))
    is_ambiguous = rasterize_segments(short_segments[is_parallel & has_source], shape, thickness=4, extension=6)
    return Streaks(coverage, is_on_path, is_ambiguous)


def _compute_streak_strength(excess: ExcessLight) -> np.ndarray:
    """Compute the highest (H, W) ridge response of the three widths, scaled so that 1 is the threshold."""
    height, width = shape = excess.light.shape
    detail = _normalize_detail(excess.detail, excess.tolerance)
    thin_strength = compute_ridge_response(detail, flank_distance=2) / _THIN_STREAK_THRESHOLD

    wide_detail = resize_plane(detail, (height // _WIDE_STREAK_FACTOR, width // _WIDE_STREAK_FACTOR))
    wide_strength = compute_ridge_response(wide_detail, flank_distance=2) / _WIDE_STREAK_THRESHOLD

    # `excess.detail` retains only the edges of a band, so bands have their own high-pass filter.
    light, tolerance, valid_fraction = (
        bin_pixels(plane, _BAND_FACTOR) for plane in (excess.light, excess.tolerance, np.float32(excess.is_valid))
    )
    band_detail = _normalize_detail((light - apply_gaussian_blur(light, 2.0)) * (valid_fraction > 0.5), tolerance)
    band_strength = compute_ridge_response(band_detail, flank_distance=3) / _BAND_THRESHOLD

    coarse_strength = np.maximum(resize_bilinear(wide_strength, shape), resize_bilinear(band_strength, shape))
    return np.maximum(thin_strength, coarse_strength)


def _normalize_detail(detail: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
    """Return the clipped (H, W) `detail` in units of `tolerance`, with zeros along the border."""
    normalized = (detail / tolerance).clip(-MAX_AMPLITUDE, MAX_AMPLITUDE)
    # Glare that the frame's border truncates resembles a line.
    normalized[:2] = normalized[-2:] = 0
    normalized[:, :2] = normalized[:, -2:] = 0
    return normalized


def _select_streaks(
    segments: np.ndarray, excess: ExcessLight, strength: np.ndarray, source_distance: np.ndarray
) -> np.ndarray:
    """Return those of `segments` that are neither shimmer, nor the edge of a light source, nor an edge's residue."""
    if not len(segments):
        return segments
    lengths = compute_lengths(segments, strength.shape)
    extents = _measure_extents(segments, source_distance, ANALYSIS_LENGTH / 2)
    has_source = np.isfinite(extents)
    # Rays and ripples also form lines, but only near their light sources. Long ripples run beside theirs.
    max_distances = sample_segments(source_distance, segments).max(axis=1)
    is_long_ray = (extents > _MAX_SHIMMER_EXTENT) & (extents < lengths + _MAX_SOURCE_GAP)
    is_beyond_shimmer = (max_distances > _MAX_SHIMMER_RAY_LENGTH) | is_long_ray
    # A line that never leaves bright glare is the edge of a light source that the GT shows too dimly to detect.
    detail = sample_segments(excess.detail, segments)
    is_beyond_glare = (sample_segments(excess.light, segments) - detail).min(axis=1) < _MAX_BACKGROUND_LIGHT

    # The scene's own edges also leave lines, but those are weak, and do not point at a light source.
    scores = sample_segments(strength, segments).mean(axis=1) * np.sqrt(lengths / _MAX_SHIMMER_RAY_LENGTH)
    exceeds_residue = detail.mean(axis=1) > _MAX_EDGE_RESIDUE * _measure_edge_heights(excess.scene, segments)
    is_prominent = (scores > _SOURCELESS_STREAK_THRESHOLD) & exceeds_residue
    is_streak = is_beyond_shimmer & is_beyond_glare & (has_source | is_prominent)
    return segments[is_streak & ~_is_along_border(segments, strength.shape)]


def _measure_extents(segments: np.ndarray, source_distance: np.ndarray, extension: float) -> np.ndarray:
    """Return the distance from the light source that each of `segments` points at to the segment's farther endpoint.

    It is infinite if the segment reaches no light source when it is extended by `extension`.
    """
    shape = source_distance.shape
    distances = sample_segments(source_distance, extend_segments(segments, extension, shape))
    half_lengths = compute_lengths(segments, shape)[:, None] / 2
    midpoint_distances = np.abs(2 * SAMPLE_FRACTIONS - 1) * (half_lengths + extension)
    is_at_source = distances < _MAX_SOURCE_DISTANCE + _MAX_BEND * midpoint_distances
    return np.where(is_at_source, midpoint_distances + half_lengths, np.inf).min(axis=1)


def _is_along_border(segments: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return whether both endpoints of each of `segments` are near the same side of a frame of `shape` (H, W)."""
    max_coordinates = np.array(shape[::-1]) - 1
    side_distances = np.concatenate([segments, max_coordinates - segments], axis=2)
    return side_distances.max(axis=1).min(axis=1) < _MIN_BORDER_DISTANCE


def _measure_edge_heights(plane: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Return the absolute mean difference of an (H, W) plane between the two sides of each of `segments`."""
    offsets = _EDGE_SAMPLE_DISTANCE * compute_directions(segments)[:, None, ::-1] * (1, -1)
    max_coordinates = np.array(plane.shape[::-1]) - 1
    left = sample_segments(plane, (segments - offsets).clip(0, max_coordinates))
    right = sample_segments(plane, (segments + offsets).clip(0, max_coordinates))
    return np.abs((left - right).mean(axis=1))
