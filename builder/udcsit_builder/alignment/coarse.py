"""The coarse stage of the alignment: views of a frame, approximate shifts, and the selection of tiles.

A frame is split into two views that share no photosite. Both frames of a pair come from one sensor, so its hot pixels
and fixed-pattern noise correlate perfectly at zero shift. Correlating each view of the GT with the *other* view of the
input leaves only the scene. Summing both combinations cancels any offset between the views, such as the half pixel
between the Bayer greens.

A detail array holds small, high-pass filtered copies of both views, as (2, h, w). Its pixels are coarse pixels.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from udcsit_datasets.image.filters import bin_pixels, compute_local_mean

from .correlation import compute_sqrt, correlate_tiles, refine_peaks

type Views = tuple[np.ndarray, np.ndarray]
"""Two (H, W) planes of one frame that share no photosite."""

_NEIGHBOR_MEAN_KERNEL = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]], np.float32) / 4

_BAND_COUNT = 8
_MIN_BAND_LENGTH = 8
_MAX_STRIPE_WIDTH = 33
_MAX_EXACT_SUM_LENGTH = 256
"""The number of uint16 values whose sum float32 always represents exactly."""
_STRIPE_SIGN_THRESHOLD = 0.58
"""A frame has stripe noise if this fraction of its lines deviate with the same sign at both ends."""

_PEAK_COUNT = 4
_CHANCE_PEAK_HEIGHT = 13.0
"""The highest peak that unrelated scenes produce, in standard deviations."""
_CHANCE_PEAK_MARGIN = 5.0
"""The largest margin over the third peak that unrelated scenes produce, in standard deviations."""

_TARGET_TILE_COUNT = 36


def extract_views(frame: np.ndarray, bin_factor: int) -> Views:
    """Split a (C, H, W) frame into two views, binned by `bin_factor`, which is a power of two."""
    if len(frame) == 4:
        first_green = bin_pixels(_cast_for_opencv(frame[0]), bin_factor)
        second_green = bin_pixels(_cast_for_opencv(frame[3]), bin_factor)
        return first_green, second_green
    if len(frame) == 3:
        red, green, blue = (bin_pixels(_cast_for_opencv(plane), bin_factor) for plane in frame)
        return green, cv2.addWeighted(red, 0.5, blue, 0.5, 0)
    plane = _cast_for_opencv(frame[0])
    if bin_factor == 1:
        return _split_checkerboard(plane)
    diagonal, antidiagonal = _sum_block_diagonals(plane)
    return bin_pixels(diagonal, bin_factor // 2), bin_pixels(antidiagonal, bin_factor // 2)


def _cast_for_opencv(plane: np.ndarray) -> np.ndarray:
    return plane if plane.dtype in (np.uint16, np.float32) else plane.astype(np.float32)


def _split_checkerboard(plane: np.ndarray) -> Views:
    """Split an (H, W) plane by checkerboard parity, and interpolate each view's missing pixels from its own."""
    plane = plane.astype(np.float32)
    interpolated = cv2.filter2D(plane, -1, _NEIGHBOR_MEAN_KERNEL)
    height, width = plane.shape
    is_even = np.add.outer(np.arange(height), np.arange(width)) % 2 == 0
    return np.where(is_even, plane, interpolated), np.where(is_even, interpolated, plane)


def _sum_block_diagonals(plane: np.ndarray) -> Views:
    """Sum the diagonal and the antidiagonal of each 2×2 block of an (H, W) plane, as two (H // 2, W // 2) views."""
    plane = plane[: plane.shape[0] // 2 * 2, : plane.shape[1] // 2 * 2]
    even_rows = plane[::2]
    odd_rows = plane[1::2]
    diagonal_terms = even_rows[:, ::2], odd_rows[:, 1::2]
    antidiagonal_terms = even_rows[:, 1::2], odd_rows[:, ::2]
    diagonal = np.add(*diagonal_terms, dtype=np.float32)
    antidiagonal = np.add(*antidiagonal_terms, dtype=np.float32)
    return diagonal, antidiagonal


def remove_stripe_noise(views: Views) -> Views:
    """Subtract the sensor's column and row noise, which spans the frame and is common to both views."""
    for axis in (0, 1):
        stripes = _estimate_stripe_noise(views[0], axis)
        if stripes is not None:
            stripes = np.expand_dims(stripes, axis)
            views = views[0] - stripes, views[1] - stripes
    return views


def _estimate_stripe_noise(view: np.ndarray, axis: int) -> np.ndarray | None:
    """Return the offset of each column (`axis` 0) or row (`axis` 1), or None if no stripe noise is detected."""
    if view.shape[axis] < _MIN_BAND_LENGTH * _BAND_COUNT:
        return None
    bands = np.array_split(view, _BAND_COUNT, axis)
    # Lines in the scene rarely span the frame, and never in most columns, so only stripes correlate the outer bands.
    outer_signs = np.sign(_compute_line_offsets(bands[:2] + bands[-2:], axis))
    same_sign_fraction = np.mean(outer_signs[:2] == outer_signs[:1:-1])
    if same_sign_fraction < _STRIPE_SIGN_THRESHOLD:
        return None
    return np.median(_compute_line_offsets(bands, axis), axis=0)


def _compute_line_offsets(bands: list[np.ndarray], axis: int) -> np.ndarray:
    """Compute the (bands, lines) differences between each line's mean along `axis` and the mean of its neighbors."""
    line_means = np.array([_sum_lines(band, axis) / band.shape[axis] for band in bands])
    return line_means - cv2.blur(line_means, (_MAX_STRIPE_WIDTH, 1))


def _sum_lines(band: np.ndarray, axis: int) -> np.ndarray:
    """Sum an (H, W) `band` along `axis`, as float32."""
    # OpenCV vectorizes only the sum along axis 0. The order of the terms is irrelevant while the sum is exact.
    if axis == 1 and band.dtype == np.uint16 and band.shape[1] <= _MAX_EXACT_SUM_LENGTH:
        return _sum_lines(cv2.transpose(band), axis=0)
    return cv2.reduce(band, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32F).ravel()


def extract_detail(views: Views, bin_factor: int) -> np.ndarray:
    """Return the (2, h, w) detail array of `views`, binned by `bin_factor`."""
    sqrt_views = [compute_sqrt(bin_pixels(view, bin_factor)) for view in views]
    return np.stack([view - compute_local_mean(view, 7) for view in sqrt_views])


def mask_tiles(detail: np.ndarray, corners: np.ndarray, tile_size: int) -> np.ndarray:
    """Return a copy of `detail` with zeros in the square tiles at (N, 2) `corners` (top, left), in coarse pixels."""
    masked = detail.copy()
    for top, left in corners.astype(int):
        masked[:, max(top, 0) : max(top + tile_size, 0), max(left, 0) : max(left + tile_size, 0)] = 0
    return masked


class CoarseShift(NamedTuple):
    """One peak of the correlation between two detail arrays."""

    shift: np.ndarray
    """The (dy, dx) from the GT to the input, in coarse pixels."""
    match_score: float
    """The evidence that the frames show the same scene. Unrelated scenes score up to 1."""


def find_coarse_shifts(gt_detail: np.ndarray, lq_detail: np.ndarray) -> list[CoarseShift]:
    """Return the highest correlation peak of two detail arrays, followed by any other significant peaks.

    The search covers a third of the frame in each direction regardless of `max_shift`, so that an out-of-range shift
    is reported as such.
    """
    height, width = (_round_down_to_fft_size(length) for length in gt_detail.shape[1:])
    gt_tile = _normalize_contrast(gt_detail)[:, None, :height, :width]
    lq_tile = _normalize_contrast(lq_detail)[:, None, :height, :width]
    surfaces = correlate_tiles(gt_tile, lq_tile)
    radius = np.array([height, width]) // 3
    centered_surface = np.roll(surfaces[0], radius.tolist(), axis=(0, 1))
    search_area = centered_surface[: 2 * radius[0] + 1, : 2 * radius[1] + 1].copy()

    peak_offsets = []
    peak_heights = []
    for _ in range(_PEAK_COUNT):
        y, x = divmod(int(search_area.argmax()), search_area.shape[1])
        peak_offsets.append(np.array([[y, x]]) - radius)
        peak_heights.append(float(search_area[y, x]))
        search_area[max(y - 4, 0) : y + 5, max(x - 4, 0) : x + 5] = 0  # non-maximum suppression

    coarse_shifts = []
    for rank, (offset, peak_height) in enumerate(zip(peak_offsets, peak_heights, strict=True)):
        if rank == 0 or peak_height > _CHANCE_PEAK_HEIGHT / 2:
            # A periodic pattern or a single edge gives many peaks of similar height, and therefore a small margin.
            margin = peak_height - peak_heights[2]
            match_score = max(0, min(peak_height / _CHANCE_PEAK_HEIGHT, margin / _CHANCE_PEAK_MARGIN))
            coarse_shifts.append(CoarseShift(refine_peaks(surfaces, offset).offsets[0], match_score))
    return coarse_shifts


def _normalize_contrast(detail: np.ndarray) -> np.ndarray:
    """Divide `detail` by its local amplitude, so that low-contrast and high-contrast regions have similar weight."""
    amplitude = compute_local_mean(np.abs(detail[0] + detail[1]), 15)
    return detail / (amplitude + amplitude.mean() / 2 + 1e-9)


def _round_down_to_fft_size(length: int) -> int:
    return next(size for size in range(length, 0, -1) if cv2.getOptimalDFTSize(size) == size)


def select_tile_corners(gt_detail: np.ndarray, lq_detail: np.ndarray, shift: np.ndarray, tile_size: int) -> np.ndarray:
    """Select, in each block of a grid over the frames' overlap, the tile in which both frames have the most detail.

    `shift` is the integer (dy, dx) from the GT to the input. The result is the (N, 2) corners (top, left) in the GT.
    All lengths are in coarse pixels.
    """
    overlap_start = np.maximum(0, -shift)
    overlap_stop = np.minimum(gt_detail.shape[1:], gt_detail.shape[1:] - shift)
    gt_energy = _compute_common_energy(gt_detail, overlap_start, overlap_stop)
    lq_energy = _compute_common_energy(lq_detail, overlap_start + shift, overlap_stop + shift)
    energy = np.minimum(gt_energy, lq_energy)
    amplitude = np.sqrt(energy.clip(0))
    half_tile = tile_size // 2
    center_scores = compute_local_mean(amplitude, max(1, half_tile))
    corner_scores = center_scores[half_tile:, half_tile:]

    corner_range = overlap_stop - overlap_start - tile_size + 1
    spacing = max(math.sqrt(corner_range.prod() / _TARGET_TILE_COUNT), 0.55 * tile_size, 1)
    block_counts = np.maximum(np.rint(corner_range / spacing).astype(int), 1)
    block_size = corner_range // block_counts
    # The end of each block is not searched, so that adjacent blocks cannot select the same position.
    search_height, search_width = np.maximum(block_size - half_tile, 1)
    block_tops = np.linspace(0, corner_range[0] - search_height, block_counts[0]).astype(int)
    block_lefts = np.linspace(0, corner_range[1] - search_width, block_counts[1]).astype(int)
    corners = []
    for top in block_tops:
        for left in block_lefts:
            block_scores = corner_scores[top : top + search_height, left : left + search_width]
            row, column = divmod(int(block_scores.argmax()), search_width)
            corners.append((top + row, left + column))
    return np.array(corners) + overlap_start


def _compute_common_energy(detail: np.ndarray, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    """Multiply the two views from `start` to `stop` (y, x). Hot pixels occur in one view only, and are suppressed."""
    return (detail[0] * detail[1])[start[0] : stop[0], start[1] : stop[1]]
