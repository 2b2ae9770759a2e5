"""The default alignment method: a coarse phase correlation, then tile correlations, then a robust motion fit.

There are three resolutions. A view pixel is `bin_factor` frame pixels wide, and a coarse pixel is `coarse_factor`
view pixels wide.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from udcsit_datasets.image.filters import bin_pixels, compute_bin_factor

from .coarse import (
    CoarseShift,
    Views,
    extract_detail,
    extract_views,
    find_coarse_shifts,
    mask_tiles,
    remove_stripe_noise,
    select_tile_corners,
)
from .confidence import assess_match
from .motion import compute_homography
from .result import Alignment, make_rigid_homography
from .tiles import TileMatch, TileMatcher

_MIN_FRAME_SIZE = 32
_MAX_VIEW_LENGTH = 1150
_MAX_COARSE_LENGTH = 288
_TILE_SIZE = 64
"""In view pixels."""
_MIN_DETAIL_AMPLITUDE = 1e-4
"""A frame with less detail is blank."""
_INLIER_TOLERANCE = 0.5
"""The residual that is expected of an inlier, in frame pixels."""
_MIN_INLIER_TOLERANCE = 0.15
"""The lower bound on that residual, in view pixels."""
_DOMINANT_SUPPORT_FRACTION = 0.55
"""If this fraction of the tiles supports the first candidate, no other candidate is evaluated."""
_MASKING_PEAK_SCORE = 0.5
"""Tiles with a higher peak score are masked in the second coarse search."""
_TARGET_SHIFT_ERROR = 0.15
"""The standard error, in frame pixels, above which the views are binned further, so that tiles cover more area."""
_SAME_MOTION_DISTANCE = 2
"""Candidates whose shifts differ by less, in view pixels, have the same motion."""
_MIN_SECONDARY_MATCH_SCORE = 0.3
"""Coarse shifts after the first are evaluated only above this match score."""

# If the peak support is below both this value and this fraction of the tiles, the match score falls in proportion.
_FULL_PEAK_SUPPORT = 2.4
_FULL_PEAK_SUPPORT_FRACTION = 0.4

# A cluster with this support raises the match score to this value, regardless of the coarse correlation.
_CONCLUSIVE_SUPPORT = 12
_CONCLUSIVE_MATCH_SCORE = 1.3


@dataclass(frozen=True)
class _Pyramid:
    """A pair's frames at the view resolution and at the coarse resolution."""

    frame_shape: tuple[int, int]
    gt_views: Views
    lq_views: Views
    gt_detail: np.ndarray
    lq_detail: np.ndarray
    bin_factor: int
    coarse_factor: int

    @classmethod
    def from_frames(cls, gt: np.ndarray, lq: np.ndarray) -> _Pyramid:
        """Build the pyramid of two (C, H, W) frames."""
        frame_shape = gt.shape[1], gt.shape[2]
        bin_factor = compute_bin_factor(frame_shape, _MAX_VIEW_LENGTH)
        gt_views = remove_stripe_noise(extract_views(gt, bin_factor))
        coarse_factor = compute_bin_factor(gt_views[0].shape, _MAX_COARSE_LENGTH)
        gt_detail = extract_detail(gt_views, coarse_factor)  # while the views are in the CPU cache
        lq_views = remove_stripe_noise(extract_views(lq, bin_factor))
        lq_detail = extract_detail(lq_views, coarse_factor)
        return cls(frame_shape, gt_views, lq_views, gt_detail, lq_detail, bin_factor, coarse_factor)

    def halve_views(self) -> _Pyramid:
        """Return a pyramid with the views binned by 2, and the same detail arrays."""
        return replace(
            self,
            gt_views=(bin_pixels(self.gt_views[0], 2), bin_pixels(self.gt_views[1], 2)),
            lq_views=(bin_pixels(self.lq_views[0], 2), bin_pixels(self.lq_views[1], 2)),
            bin_factor=2 * self.bin_factor,
            coarse_factor=self.coarse_factor // 2,
        )


@dataclass(frozen=True)
class _Candidate:
    """The tile match that starts from one coarse shift."""

    matcher: TileMatcher
    match: TileMatch
    match_score: float
    """The evidence that the frames show the same scene. Unrelated scenes score up to 1."""
    bin_factor: int

    @property
    def cluster_score(self) -> float:
        """The score of the best motion cluster, or 0 if there is none."""
        return self.match.clusters[0].score if self.match.clusters else 0.0

    @property
    def shift_error(self) -> float:
        """The standard error of the shift, in frame pixels. It is infinite if there is no motion cluster."""
        return self.bin_factor * self.match.clusters[0].shift_error if self.match.clusters else math.inf


def align_by_phase_correlation(gt: np.ndarray, lq: np.ndarray, max_shift: int, thorough: bool) -> Alignment:
    """Align two (C, H, W) frames of the same shape. The arguments and the sign of the shift are those of `align`."""
    shape = gt.shape[1], gt.shape[2]
    if min(shape) < _MIN_FRAME_SIZE:
        return _make_failed_alignment(shape, f"frames under {_MIN_FRAME_SIZE} px are too small to match")
    pyramid = _Pyramid.from_frames(gt, lq)
    details = pyramid.gt_detail, pyramid.lq_detail
    if not all(np.isfinite(detail).all() for detail in details):
        return _make_failed_alignment(shape, "a frame holds NaN or infinite values")
    if min(np.abs(detail).max() for detail in details) < _MIN_DETAIL_AMPLITUDE:
        return _make_failed_alignment(shape, "a frame is blank or fully saturated")

    coarse_shifts = find_coarse_shifts(pyramid.gt_detail, pyramid.lq_detail)
    candidates = _find_candidates(pyramid, coarse_shifts)
    best = _select_best_candidate(candidates)
    # A blurred frame has only low-frequency detail, which tiles measure more precisely at a lower resolution.
    while best.shift_error > _TARGET_SHIFT_ERROR and pyramid.coarse_factor > 1:
        pyramid = pyramid.halve_views()
        coarser_candidates = _find_candidates(pyramid, coarse_shifts)
        coarser_best = _select_best_candidate(coarser_candidates)
        if coarser_best.shift_error < best.shift_error:
            candidates = coarser_candidates
            best = coarser_best
    return _make_alignment(best, candidates, shape, max_shift, thorough)


def _find_candidates(pyramid: _Pyramid, coarse_shifts: list[CoarseShift]) -> list[_Candidate]:
    """Match tiles at the first coarse shift and, unless most tiles support it, at the other plausible shifts."""
    coarse_factor = pyramid.coarse_factor
    frame_size = np.array(pyramid.frame_shape) / pyramid.bin_factor
    tolerance = max(_MIN_INLIER_TOLERANCE, _INLIER_TOLERANCE / pyramid.bin_factor)

    @cache  # the second coarse search often returns the same peak again
    def match_at_shift(detail_shift: tuple[int, ...], view_shift: tuple[int, ...]) -> tuple[TileMatcher, TileMatch]:
        shift = np.array(detail_shift)
        overlap_size = (pyramid.gt_detail.shape[1:] - np.abs(shift)) * coarse_factor
        tile_size = int(min(_TILE_SIZE, *overlap_size))
        coarse_corners = select_tile_corners(pyramid.gt_detail, pyramid.lq_detail, shift, tile_size // coarse_factor)
        matcher = TileMatcher(pyramid.gt_views, pyramid.lq_views, tile_size, frame_size, tolerance)
        return matcher, matcher.match_tiles(coarse_corners * coarse_factor, np.array(view_shift))

    def evaluate_shift(coarse_shift: CoarseShift) -> _Candidate:
        detail_shift = np.rint(coarse_shift.shift).astype(int)
        view_shift = np.rint(coarse_shift.shift * coarse_factor).astype(int)
        matcher, match = match_at_shift(tuple(detail_shift), tuple(view_shift))
        match_score = _adjust_match_score(coarse_shift.match_score, match)
        return _Candidate(matcher, match, match_score, pyramid.bin_factor)

    first = evaluate_shift(coarse_shifts[0])
    if first.match.has_cluster_support(_DOMINANT_SUPPORT_FRACTION * len(first.match.corners)):
        return [first]
    # The highest peak may belong to a moving object. Evaluate the other peaks, and search again without its tiles.
    other_shifts = [*coarse_shifts[1:], *_find_unexplained_shifts(pyramid, first)]
    other_candidates = [
        evaluate_shift(shift) for shift in other_shifts if shift.match_score > _MIN_SECONDARY_MATCH_SCORE
    ]
    return [first, *other_candidates]


def _find_unexplained_shifts(pyramid: _Pyramid, candidate: _Candidate) -> list[CoarseShift]:
    """Repeat the coarse search, with the tiles that `candidate` explains masked in both frames."""
    match = candidate.match
    gt_corners = match.corners[match.peak_scores > _MASKING_PEAK_SCORE]
    lq_corners = gt_corners + match.motion[:2]
    tile_size = candidate.matcher.tile_size // pyramid.coarse_factor
    gt_masked = mask_tiles(pyramid.gt_detail, gt_corners / pyramid.coarse_factor, tile_size)
    lq_masked = mask_tiles(pyramid.lq_detail, lq_corners / pyramid.coarse_factor, tile_size)
    return find_coarse_shifts(gt_masked, lq_masked)


def _select_best_candidate(candidates: list[_Candidate]) -> _Candidate:
    return max(candidates, key=lambda candidate: (candidate.cluster_score, candidate.match.peak_support))


def _adjust_match_score(coarse_score: float, match: TileMatch) -> float:
    """Lower a coarse shift's match score if few tiles support it, and raise it if many do."""
    full_support = min(_FULL_PEAK_SUPPORT, _FULL_PEAK_SUPPORT_FRACTION * len(match.corners))
    match_score = coarse_score * min(1, match.peak_support / full_support)
    if match.has_cluster_support(_CONCLUSIVE_SUPPORT):
        return max(match_score, _CONCLUSIVE_MATCH_SCORE)
    return match_score


def _make_alignment(
    best: _Candidate, candidates: list[_Candidate], shape: tuple[int, int], max_shift: int, thorough: bool
) -> Alignment:
    """Assess `best` against all `candidates`, and convert its motion to an `Alignment` in frame pixels."""
    match = best.match
    match_score = max(
        candidate.match_score
        for candidate in candidates
        if math.dist(candidate.match.motion[:2], match.motion[:2]) < _SAME_MOTION_DISTANCE
    )
    clusters = list(match.clusters)
    for candidate in candidates:
        if candidate is not best:
            clusters.extend(candidate.match.clusters)
    assessment = assess_match(match_score, clusters, match.peaks, best.bin_factor)
    failure_reason = assessment.failure_reason

    view_motion = match.motion
    if thorough and not (failure_reason or assessment.warning):
        view_motion = best.matcher.refine_motion(view_motion)
    motion = best.bin_factor * view_motion
    dy, dx = motion[:2].tolist()
    if not failure_reason and max(abs(round(dy)), abs(round(dx))) > max_shift:
        failure_reason = f"the shift ({dy:.1f}, {dx:.1f}) is beyond the range of ±{max_shift}"

    half_diagonal = math.hypot(*shape) / 2
    similarity = complex(1 + motion[2] / half_diagonal, motion[3] / half_diagonal)
    return Alignment(
        shift=(dy, dx),
        confidence=assessment.confidence,
        reason=failure_reason,
        rotation=math.degrees(np.angle(similarity)),
        scale=abs(similarity),
        homography=compute_homography(motion, np.array(shape)),
        shape=shape,
        scatter=max(best.bin_factor * match.scatter, assessment.motion_separation / 2),
        doubt=None if failure_reason else assessment.warning,
    )


def _make_failed_alignment(shape: tuple[int, int], reason: str) -> Alignment:
    """Return an alignment failure with the identity motion. `reason` is stored in datasets."""
    identity = make_rigid_homography(shape, (0, 0))
    return Alignment(
        shift=(0.0, 0.0), confidence=0.0, reason=reason, rotation=0.0, scale=1.0, homography=identity, shape=shape
    )
