"""Clustering of tiles by motion, to separate the scene's motion from that of moving objects.

Each tile contributes a support of at most 1, however sharp it is, so that a detailed object cannot outweigh a
low-texture background. An inlier score is a tile's fit to a motion, from 0 to 1. Lengths are in view pixels.
"""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from .correlation import TilePeaks
from .motion import HOMOGRAPHY, SIMILARITY, compute_field, estimate_shift_error, fit_motion, generate_hypotheses

_MAX_CLUSTERS = 3
_MAX_ANCHORS = 20
_TRANSLATION_BONUS = 1.15
"""The factor on the support of a pure translation, which makes it win a near tie."""
_SUFFICIENT_SUPPORT_FRACTION = 0.8
"""If the initial motion has this fraction of the unexplained support, no other hypothesis is tested."""
_MIN_TILE_ERROR = 0.05
"""The lower bound on a tile's standard error."""
_MAX_BIAS = 3.0
"""In tiles: the largest net deviation in one direction that is attributed to noise."""

# A cluster requires this support or, in a small frame, this fraction of the tile count.
_MIN_SUPPORT = 1.8
_MIN_SUPPORT_FRACTION = 0.4

# The support that makes an exact motion significant, and the extra support for each `tolerance` of standard error.
_SIGNIFICANT_SUPPORT = 2.5
_SUPPORT_PER_ERROR = 1.5

# The inlier score above which a tile is an inlier, and the score below which it is an outlier.
_INLIER_THRESHOLD = 0.3
_OUTLIER_THRESHOLD = 0.05

# Differences between a tile's inlier scores for two motions: a tie, a clear preference, and full support.
_TIE_MARGIN = 0.1
_DECISIVE_MARGIN = 0.25
_FULL_SUPPORT_MARGIN = 0.5


@dataclass(frozen=True)
class MotionCluster:
    """A set of tiles that are inliers of one motion."""

    motion: np.ndarray
    """The (8,) motion parameters."""
    support: float
    """The number of inliers, weighted by their reliability."""
    area_fraction: float
    """The fraction of the frame that the inliers' convex hull covers."""
    shift_error: float
    """The standard error of the shift, in its least constrained direction."""
    inlier_scores: np.ndarray
    """(N,): the inlier score of every tile, including those of other clusters."""
    is_significant: bool
    """Whether the support exceeds what mismatched tiles give by chance to a motion with this `shift_error`."""

    @property
    def score(self) -> float:
        """The ranking score, which increases with the support and with the area."""
        return math.sqrt(self.support) * (self.area_fraction + 0.05)


def find_motion_clusters(
    peaks: TilePeaks, initial_motion: np.ndarray, tolerance: float, max_deformation: float, frame_area: float
) -> list[MotionCluster]:
    """Cluster the tiles by motion, and return the clusters in descending order of score.

    Args:
        peaks: The tiles' measured displacements.
        initial_motion: The (8,) motion that is tested before any other.
        tolerance: The residual that is expected of an inlier, in addition to its own standard error.
        max_deformation: The largest rotation or scale change, as the displacement that it causes at a corner.
        frame_area: The frame's area, in the normalized coordinates of `peaks.points`.
    """
    clusters: list[MotionCluster] = []
    min_support = min(_MIN_SUPPORT, _MIN_SUPPORT_FRACTION * len(peaks.reliability))
    initial_field = compute_field(peaks.points, initial_motion)
    previous_scores = np.zeros_like(peaks.reliability)  # each tile's highest inlier score in `clusters`
    while len(clusters) < _MAX_CLUSTERS:
        has_outliers = peaks.reliability[previous_scores < _OUTLIER_THRESHOLD].sum() >= min_support
        if not (has_outliers or (len(clusters) == 1 and _is_biased(peaks, clusters[0], tolerance))):
            break
        field = _select_hypothesis(peaks, previous_scores, initial_field, tolerance, max_deformation)
        cluster = _fit_cluster(peaks, field, previous_scores, tolerance, frame_area)
        if cluster is None or cluster.support < min_support:
            break
        clusters.append(cluster)
        previous_scores = np.maximum(previous_scores, cluster.inlier_scores)

    significant_clusters = [cluster for cluster in clusters[1:] if cluster.is_significant]
    if significant_clusters:
        primary = clusters[0]
        secondary = max(significant_clusters, key=lambda cluster: cluster.support)
        remaining = [cluster for cluster in clusters[1:] if cluster is not secondary]
        clusters = [
            _rescore_cluster(primary, secondary, peaks, frame_area),
            _rescore_cluster(secondary, primary, peaks, frame_area),
            *remaining,
        ]
    return sorted(clusters, key=lambda cluster: -cluster.score)


def _is_biased(peaks: TilePeaks, cluster: MotionCluster, tolerance: float) -> bool:
    """Return whether many tiles deviate from the cluster's motion in the same direction.

    One blurred tile is too imprecise to reject a motion that is wrong by a few pixels, but many together can.
    """
    whitening = peaks.compute_whitening(tolerance)
    residuals = peaks.displacements - compute_field(peaks.points, cluster.motion)
    gradients = (whitening.swapaxes(1, 2) @ whitening @ residuals[..., None])[..., 0]
    directions = gradients / (np.linalg.norm(gradients, axis=1, keepdims=True) + 1e-9)
    outlier_weights = peaks.reliability * (1 - cluster.inlier_scores)
    return bool(np.linalg.norm(outlier_weights @ directions) > _MAX_BIAS)


def _select_hypothesis(
    peaks: TilePeaks, previous_scores: np.ndarray, initial_field: np.ndarray, tolerance: float, max_deformation: float
) -> np.ndarray:
    """Return the (N, 2) field of the hypothesis that most improves on the (N,) inlier scores `previous_scores`."""

    def compute_support(fields: np.ndarray) -> np.ndarray:
        score_gains = peaks.compute_inlier_scores(fields, tolerance) - previous_scores
        return score_gains.clip(0) @ peaks.reliability

    unexplained_support = peaks.reliability * (1 - previous_scores)
    if compute_support(initial_field) > _SUFFICIENT_SUPPORT_FRACTION * unexplained_support.sum():
        return initial_field
    anchor_priorities = unexplained_support * (1 + peaks.precision[:, 0].clip(0, 5))
    anchor_count = min(_MAX_ANCHORS, (unexplained_support > 0).sum())
    anchor_indices = np.argsort(-anchor_priorities, kind="stable")[:anchor_count]
    fields, deformations = generate_hypotheses(peaks.points, anchor_indices, peaks.displacements[anchor_indices])
    support = compute_support(fields)
    support *= np.where(deformations == 0, _TRANSLATION_BONUS, deformations <= max_deformation)
    return fields[support.argmax()]


def _fit_cluster(
    peaks: TilePeaks, field: np.ndarray, previous_scores: np.ndarray, tolerance: float, frame_area: float
) -> MotionCluster | None:
    """Fit a motion to the inliers of the (N, 2) `field`, or return None if it has none.

    `previous_scores` is each tile's highest inlier score for an earlier motion. An inlier of both motions, such as an
    edge parallel to their difference, constrains this fit too, but its support is not counted again.
    """
    is_first = not previous_scores.any()
    # A later motion often has only peripheral tiles, from which shear and tilt would extrapolate badly to the center.
    model = HOMOGRAPHY if is_first else SIMILARITY
    for _ in range(2):
        scores = peaks.compute_inlier_scores(field, tolerance)
        is_inlier = _find_inliers(peaks, scores, previous_scores)
        if not is_inlier.any():
            return None
        points = peaks.points[is_inlier]
        displacements = peaks.displacements[is_inlier]
        whitening = peaks.compute_whitening(_MIN_TILE_ERROR)[is_inlier]
        weights = whitening * np.sqrt(peaks.reliability[is_inlier])[:, None, None]
        motion = fit_motion(points, displacements, weights, field[is_inlier], model)
        field = compute_field(peaks.points, motion)

    support_weights = 1 if is_first else ((scores - previous_scores) / _FULL_SUPPORT_MARGIN).clip(0, 1)
    support = float((peaks.reliability * support_weights)[is_inlier].sum())
    is_decisive = is_inlier & (scores > previous_scores + _DECISIVE_MARGIN)
    shift_error = estimate_shift_error(points, displacements, weights, motion)
    return MotionCluster(
        motion=motion,
        support=support,
        area_fraction=_compute_inlier_area(peaks, is_decisive) / frame_area,
        shift_error=shift_error,
        inlier_scores=peaks.compute_inlier_scores(field, tolerance),
        is_significant=support >= _SIGNIFICANT_SUPPORT + _SUPPORT_PER_ERROR * shift_error / tolerance,
    )


def _rescore_cluster(
    cluster: MotionCluster, alternative: MotionCluster, peaks: TilePeaks, frame_area: float
) -> MotionCluster:
    """Measure a cluster's area by the tiles that prefer it, and remove the support of those that prefer `alternative`.

    Edge tiles count toward this area, because an edge that rejects one of two motions is evidence for the other.
    """
    is_decisive = (peaks.reliability > 0) & (cluster.inlier_scores > alternative.inlier_scores + _DECISIVE_MARGIN)
    is_inlier = _find_inliers(peaks, cluster.inlier_scores, alternative.inlier_scores)
    support = min(cluster.support, float(peaks.reliability[is_inlier].sum()))
    area_fraction = _compute_hull_area(peaks.points[is_decisive]) / frame_area
    return replace(cluster, support=support, area_fraction=area_fraction)


def _find_inliers(peaks: TilePeaks, scores: np.ndarray, alternative_scores: np.ndarray) -> np.ndarray:
    """Return an (N,) mask of the reliable tiles that fit a motion, and do not fit an alternative motion better."""
    return (peaks.reliability > 0) & (scores > _INLIER_THRESHOLD) & (scores > alternative_scores - _TIE_MARGIN)


def _compute_inlier_area(peaks: TilePeaks, is_inlier: np.ndarray) -> float:
    """Compute the area of the inliers' convex hull.

    An edge fits many motions, so edge tiles are omitted if at least three inliers are constrained along both axes.
    """
    is_corner = is_inlier & (peaks.precision[:, 0] > 0)
    is_selected = is_corner if is_corner.sum() >= 3 else is_inlier
    return _compute_hull_area(peaks.points[is_selected])


def _compute_hull_area(points: np.ndarray) -> float:
    if len(points) < 3:
        return 0.0
    return cv2.contourArea(cv2.convexHull(points.astype(np.float32)))
