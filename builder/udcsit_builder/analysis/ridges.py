"""A filter that responds to bright lines in any direction."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

MAX_AMPLITUDE = 3
"""The filtered plane must be within ± this value."""

_ANGLE_COUNT = 12
_RAY_LENGTH = 12
_SAMPLE_COUNT = 6
"""A ray has three pairs of samples, at 1 and 3, 5 and 7, and 9 and 11 px from its origin."""
_QUANTIZATION = 64
"""Steps per unit of the plane. The sum of the responses at all angles must fit into int16."""


class _Separations(NamedTuple):
    """The positive index differences, in a flattened plane, between the parts of the filter at one angle."""

    samples: int
    """Between the two samples of a pair."""
    pairs: int
    """Between the first and the last pair of a ray."""
    rays: int
    flanks: int


def compute_ridge_response(plane: np.ndarray, flank_distance: int) -> np.ndarray:
    """Score each pixel for lying on a bright line that continues both ways and has darker flanks.

    At each angle, the response is the mean of the darker of two opposite rays from the pixel, minus the mean of the
    brighter flank. The score is the highest response, minus the mean over the angles, which a blob also has.

    Args:
        plane: An (H, W) high-pass plane, within ±`MAX_AMPLITUDE`.
        flank_distance: The distance from the line to each flank, in px.

    Returns:
        The (H, W) float32 scores, in the units of `plane`.
    """
    height, width = plane.shape
    # In the flattened array, a shift in any direction is a contiguous slice, and adjacent rows share their padding.
    # int16 has half the memory traffic of float32.
    padding = _RAY_LENGTH + flank_distance + 1
    row_stride = width + padding
    padded = np.zeros((height + 2 * padding, row_stride), np.int16)
    padded[padding:-padding, :width] = np.rint(plane * _QUANTIZATION)
    flattened = padded.ravel()
    start = padding * row_stride
    size = height * row_stride

    zeros = np.zeros(size, np.int16)  # NumPy's maximum is slower with a scalar
    max_response = zeros.copy()
    response_sum = zeros.copy()
    for separations in _compute_separations(flank_distance, row_stride):
        # Each step combines two shifted slices, and so removes half of its separation from each margin.
        margin = sum(separations) // 2
        pair_sum = np.add(*_get_shifted_views(flattened[start - margin : start + size + margin], separations.samples))
        ray_sum = np.add(*_get_shifted_views(pair_sum, separations.pairs))
        ray_sum += _trim_margins(pair_sum, separations.pairs)
        backward_sum, forward_sum = _get_shifted_views(ray_sum, separations.rays)

        flank_sum = np.maximum(*_get_shifted_views(backward_sum + forward_sum, separations.flanks))
        np.maximum(flank_sum, zeros, out=flank_sum)
        flank_sum >>= 1
        response = _trim_margins(np.minimum(forward_sum, backward_sum), separations.flanks)
        response -= flank_sum
        np.maximum(max_response, response, out=max_response)
        response_sum += response
    mean_response = np.maximum(response_sum, zeros) / np.float32(_ANGLE_COUNT)
    scores = (max_response - mean_response) / (_QUANTIZATION * _SAMPLE_COUNT)
    return scores.reshape(height, row_stride)[:, :width]


def _get_shifted_views(values: np.ndarray, separation: int) -> tuple[np.ndarray, np.ndarray]:
    """Return two views of the 1D `values` whose corresponding elements are `separation` apart."""
    return values[:-separation], values[separation:]


def _trim_margins(values: np.ndarray, separation: int) -> np.ndarray:
    """Return the view that is midway between those of `_get_shifted_views`, for an even `separation`."""
    return values[separation // 2 : -separation // 2]


@lru_cache(maxsize=32)
def _compute_separations(flank_distance: int, row_stride: int) -> list[_Separations]:
    """Return the separations at each angle, for a flattened plane whose rows are `row_stride` apart."""

    def compute_offset(distance: int, angle: float) -> int:
        return round(distance * math.sin(angle)) * row_stride + round(distance * math.cos(angle))

    separations = []
    for angle in np.arange(_ANGLE_COUNT) * math.pi / _ANGLE_COUNT:
        first_sample, second_sample, pair_step = (compute_offset(distance, angle) for distance in (1, 3, 4))
        separations.append(
            _Separations(
                samples=abs(second_sample - first_sample),
                pairs=abs(2 * pair_step),
                rays=abs(first_sample + second_sample + 2 * pair_step),
                flanks=abs(2 * compute_offset(flank_distance, angle + math.pi / 2)),
            )
        )
    return separations
