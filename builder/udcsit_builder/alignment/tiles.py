"""The fine stage of the alignment: correlation of tiles, and estimation of their common motion.

Lengths are in view pixels. Shifts and fields are (dy, dx) from the GT to the input, and N is the number of tiles.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .clustering import MotionCluster, find_motion_clusters
from .coarse import Views
from .correlation import TilePeaks, compute_sqrt, correlate_tiles, locate_peaks, refine_peaks, sample_surfaces
from .motion import (
    compute_field,
    compute_homography,
    compute_median,
    find_consensus_offsets,
    fit_motion,
    normalize_points,
)

_CHANCE_PEAK_HEIGHT = 5.0
_MAX_PEAK_OFFSET = 2.5
"""The Hann window biases a more distant peak toward zero offset, so the input tiles are then extracted again."""
_MAX_RELATIVE_DEFORMATION = 0.06
"""The largest rotation, in radians, or relative change of scale."""


@dataclass(frozen=True)
class TileMatch:
    """The motion that one set of tiles gives, with its evidence."""

    motion: np.ndarray
    """The (8,) motion parameters."""
    corners: np.ndarray
    """(N, 2): each tile's (top, left) in the GT."""
    peak_scores: np.ndarray
    """(N,): the significance of each tile's correlation at the motion's displacement, from 0 to 1."""
    scatter: float
    """The median residual of the tiles with a high peak, minus the one pixel that is attributed to noise."""
    clusters: list[MotionCluster]
    """In descending order of score. If there are any, `motion` is the first one's."""
    peaks: TilePeaks

    @property
    def peak_support(self) -> float:
        """The sum of `peak_scores`."""
        return float(self.peak_scores.sum())

    def has_cluster_support(self, min_support: float) -> bool:
        """Return whether the first cluster exists and has a support of at least `min_support`."""
        return bool(self.clusters) and self.clusters[0].support >= min_support


@dataclass(frozen=True)
class TileMatcher:
    """An estimator of the motion between the views of two frames, from square tiles."""

    gt: Views
    lq: Views
    tile_size: int
    frame_size: np.ndarray
    """The frame's (H, W) in view pixels, including the fractional pixel that binning discards."""
    tolerance: float
    """The residual that is expected of an inlier, in addition to its own standard error."""

    def match_tiles(self, corners: np.ndarray, initial_shift: np.ndarray) -> TileMatch:
        """Estimate the motion of the GT tiles at (N, 2) `corners` (top, left), starting from `initial_shift`."""
        points = self._compute_centers(corners)
        gt_tiles = self._extract_tiles(self.gt, corners)
        max_corner = np.array(self.lq[0].shape) - self.tile_size
        half_diagonal = np.hypot(*self.frame_size) / 2
        max_deformation = _MAX_RELATIVE_DEFORMATION * half_diagonal
        frame_area = self.frame_size.prod() / half_diagonal**2

        def correlate_at_shifts(shifts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Return the (N, 2) integer shifts, limited to the frame, and the correlation surfaces around them."""
            lq_corners = (corners + np.rint(shifts).astype(int)).clip(0, max_corner)
            return lq_corners - corners, correlate_tiles(gt_tiles, self._extract_tiles(self.lq, lq_corners))

        # Fit one motion to the peaks near the consensus hypothesis.
        applied_shifts, surfaces = correlate_at_shifts(initial_shift)
        field = applied_shifts + find_consensus_offsets(points, surfaces, max_deformation)
        for _ in range(2):
            if np.abs(field - applied_shifts).max() > _MAX_PEAK_OFFSET:
                applied_shifts, surfaces = correlate_at_shifts(field)
            motion, peak_heights = _fit_nearby_peaks(points, surfaces, applied_shifts, field)
            previous_field = field
            field = compute_field(points, motion)
            if np.abs(field - previous_field).max() < 1:
                break

        # Replace that motion with the best cluster's.
        for is_last_pass in (False, True):
            peaks = TilePeaks.from_surfaces(points, surfaces, applied_shifts)
            clusters = find_motion_clusters(peaks, motion, self.tolerance, max_deformation, frame_area)
            if not clusters:
                break
            motion = clusters[0].motion
            field = compute_field(points, motion)
            expected_offsets = field - applied_shifts
            if is_last_pass or np.abs(expected_offsets).max() <= _MAX_PEAK_OFFSET:
                peak_offsets = locate_peaks(surfaces, np.rint(expected_offsets).astype(int), radius=1)
                peak_heights = sample_surfaces(surfaces, peak_offsets)
                break
            applied_shifts, surfaces = correlate_at_shifts(field)

        peak_scores = (peak_heights / _CHANCE_PEAK_HEIGHT - 1).clip(0, 1)
        scatter = self._measure_scatter(surfaces, applied_shifts, field)
        return TileMatch(motion, corners, peak_scores, scatter, clusters, peaks)

    def refine_motion(self, motion: np.ndarray) -> np.ndarray:
        """Warp the input onto the GT with the (8,) `motion`, and refit it to a dense grid of overlapping tiles."""
        height, width = self.gt[0].shape
        homography = compute_homography(motion, self.frame_size)
        first_view, second_view = (
            cv2.warpPerspective(
                view.astype(np.float32),
                homography,
                (width, height),
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
            for view in self.lq
        )
        tops, lefts = (
            np.linspace(0, length - self.tile_size, 2 * length // self.tile_size).astype(int)
            for length in (height, width)
        )
        corners = np.stack(np.meshgrid(tops, lefts), axis=-1).reshape(-1, 2)
        gt_tiles = self._extract_tiles(self.gt, corners)
        lq_tiles = self._extract_tiles((first_view, second_view), corners)
        surfaces = correlate_tiles(gt_tiles, lq_tiles)
        points = self._compute_centers(corners)
        field = compute_field(points, motion)
        refined_motion, _ = _fit_nearby_peaks(points, surfaces, applied_shifts=field, expected_field=field)
        return refined_motion

    def _compute_centers(self, corners: np.ndarray) -> np.ndarray:
        """Return the (N, 2) centers (y, x) of the tiles at `corners`, in normalized coordinates."""
        return normalize_points(corners + (self.tile_size - 1) / 2, self.frame_size)

    def _extract_tiles(self, views: Views, corners: np.ndarray) -> np.ndarray:
        """Return the square roots of the tiles at `corners`, as a (2, N, S, S) float32 array."""
        size = self.tile_size
        tiles = np.empty((2, len(corners), size, size), np.float32)
        tops, lefts = corners.T
        for view, view_tiles in zip(views, tiles, strict=True):
            compute_sqrt(sliding_window_view(view, (size, size))[tops, lefts], out=view_tiles)
        return tiles

    def _measure_scatter(self, surfaces: np.ndarray, applied_shifts: np.ndarray, field: np.ndarray) -> float:
        """Compute `TileMatch.scatter` from the distances between the tiles' own peaks and the (N, 2) `field`."""
        peak_offsets = locate_peaks(surfaces, np.zeros_like(applied_shifts), radius=self.tile_size // 6)
        is_high = sample_surfaces(surfaces, peak_offsets) > 2 * _CHANCE_PEAK_HEIGHT
        if not is_high.any():
            return 0.0
        dy, dx = (applied_shifts + peak_offsets - field).T
        distances = np.hypot(dy, dx)[is_high]
        return max(0.0, float(compute_median(distances)) - 1)


def _fit_nearby_peaks(
    points: np.ndarray, surfaces: np.ndarray, applied_shifts: np.ndarray, expected_field: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a motion to the peaks within ±2 px of `expected_field`, and return it with the (N,) peak heights."""
    expected_offsets = np.rint(expected_field - applied_shifts).astype(int)
    peak_offsets = locate_peaks(surfaces, expected_offsets, radius=2)
    offsets, heights, log_hessians = refine_peaks(surfaces, peak_offsets)
    significance = np.maximum(heights - 3, 1e-3)
    is_used = significance >= min(3, significance.max() / 4)
    weights = log_hessians * significance[:, None, None]
    displacements = applied_shifts + offsets
    motion = fit_motion(points[is_used], displacements[is_used], weights[is_used], expected_field[is_used])
    return motion, heights
