"""Classification of a match as a success, an alignment warning or an alignment failure.

The failure reasons and warnings are stored in datasets, so changing their text changes revision ids. Lengths are in
frame pixels.
"""

import math
from typing import NamedTuple

from .clustering import MotionCluster
from .correlation import TilePeaks
from .result import WARNING_CONFIDENCE_THRESHOLD

_MIN_CONFIDENCE = 0.5
# The highest confidence of a failure and of a warning, however high the match score is.
_MAX_FAILURE_CONFIDENCE = 0.49
_MAX_WARNING_CONFIDENCE = 0.75

# The standard errors of the shift above which the result is a warning and a failure.
_WARNING_SHIFT_ERROR = 0.2
_FAILURE_SHIFT_ERROR = 0.4

_MIN_MOTION_SEPARATION = 1.5
"""Motions whose shifts differ by more are distinct."""
_DOMINANCE_RATIO = 1.25
"""The ratio by which the primary cluster must exceed a second one to be accepted as the scene's motion."""
_MIN_AREA_FRACTION = 0.3
"""A cluster that covers less of the frame may be a moving object."""
_MAX_SHARP_TILE_ERROR = 0.5
"""A tile is sharp if its standard error is lower in both directions."""
_MIN_SHARP_TILE_SUPPORT = 12
_PARALLAX_SUPPORT_FRACTION = 0.8
"""Parallax is reported if the first two clusters have less than this fraction of the total support."""

_INSUFFICIENT_DETAIL_REASON = "no reliable match: too little detail is sharp and does not repeat"


class MatchAssessment(NamedTuple):
    """The confidence in a match, with its failure reason or its warning."""

    confidence: float
    failure_reason: str | None = None
    warning: str | None = None
    motion_separation: float = 0.0
    """The distance to a second motion that has at least half of the primary motion's support, or 0."""


def assess_match(
    match_score: float, clusters: list[MotionCluster], peaks: TilePeaks, bin_factor: int
) -> MatchAssessment:
    """Compute the confidence in a match, and decide whether it is a failure or needs a warning.

    Args:
        match_score: The evidence that the frames show the same scene. Unrelated scenes score up to 1.
        clusters: The motion clusters, of which the first is the selected motion's.
        peaks: The tile measurements that the selected motion was fitted to.
        bin_factor: The size of a view pixel, in frame pixels.
    """
    confidence = float(match_score**2 / (1 + match_score**2))
    if confidence < _MIN_CONFIDENCE:
        return MatchAssessment(confidence, failure_reason=f"no reliable match (confidence {confidence:.2f})")
    if not clusters:
        return _make_failure(_INSUFFICIENT_DETAIL_REASON)
    if _has_parallax(clusters, peaks, bin_factor):
        return _make_warning(confidence, "many motions, as with parallax")

    primary = clusters[0]
    shift_error = bin_factor * primary.shift_error
    if shift_error > _FAILURE_SHIFT_ERROR:
        return _make_failure(_INSUFFICIENT_DETAIL_REASON)
    for secondary in sorted(clusters[1:], key=lambda cluster: -cluster.score):
        separation = bin_factor * math.dist(secondary.motion[:2], primary.motion[:2])
        if separation > _MIN_MOTION_SEPARATION + 2 * bin_factor * secondary.shift_error and secondary.is_significant:
            # Defocus also produces several motions: it spreads the peaks over a ring, and leaves few tiles sharp.
            if shift_error > _WARNING_SHIFT_ERROR and not _has_many_sharp_tiles(peaks, bin_factor):
                return _make_failure(_INSUFFICIENT_DETAIL_REASON)
            return _assess_two_motions(confidence, primary, secondary, separation)

    if shift_error > _WARNING_SHIFT_ERROR:
        return _make_warning(confidence, "little detail that is sharp and does not repeat")
    if primary.area_fraction < _MIN_AREA_FRACTION and 2 * primary.support < len(peaks.reliability):
        return _make_warning(confidence, "only a small part of the frame matches, and it may have moved")
    if confidence < WARNING_CONFIDENCE_THRESHOLD:
        return MatchAssessment(confidence, warning="the match is weak")
    return MatchAssessment(confidence)


def _assess_two_motions(
    confidence: float, primary: MotionCluster, secondary: MotionCluster, separation: float
) -> MatchAssessment:
    """Return a warning if `primary` dominates `secondary`, and otherwise a failure."""
    is_localized = primary.area_fraction < min(_MIN_AREA_FRACTION, _DOMINANCE_RATIO * secondary.area_fraction)
    if is_localized or primary.score < _DOMINANCE_RATIO * secondary.score:
        return _make_failure(f"parts of the frame move {separation:.0f} px apart, and neither holds most of it")
    motion_separation = separation if 2 * secondary.support >= primary.support else 0.0
    return _make_warning(confidence, f"two motions, {separation:.1f} px apart", motion_separation)


def _make_failure(reason: str) -> MatchAssessment:
    return MatchAssessment(_MAX_FAILURE_CONFIDENCE, failure_reason=reason)


def _make_warning(confidence: float, warning: str, motion_separation: float = 0.0) -> MatchAssessment:
    capped_confidence = min(confidence, _MAX_WARNING_CONFIDENCE)
    return MatchAssessment(capped_confidence, warning=warning, motion_separation=motion_separation)


def _has_parallax(clusters: list[MotionCluster], peaks: TilePeaks, bin_factor: int) -> bool:
    """Return whether many tiles are sharp, but two motions do not explain their displacements."""
    explained_support = sum(cluster.support for cluster in clusters[:2])
    min_support = _PARALLAX_SUPPORT_FRACTION * peaks.reliability.sum()
    return _has_many_sharp_tiles(peaks, bin_factor) and explained_support < min_support


def _has_many_sharp_tiles(peaks: TilePeaks, bin_factor: int) -> bool:
    is_sharp = peaks.precision[:, 0] > bin_factor / _MAX_SHARP_TILE_ERROR
    return float(peaks.reliability[is_sharp].sum()) >= _MIN_SHARP_TILE_SUPPORT
