"""The formulas of PSNR and SSIM, for (C, H, W) float32 frames of any backend."""

import math

from ..errors import UdcsitError
from .backend import Array, ArrayBackend

WINDOW_RADIUS = 5
WINDOW_SIGMA = 1.5
LUMINANCE_CONSTANT = 0.01
"""K1 of SSIM."""
CONTRAST_CONSTANT = 0.03
"""K2 of SSIM."""
_INTERIOR = (slice(WINDOW_RADIUS, -WINDOW_RADIUS),) * 2
"""The pixels of a plane whose window is entirely inside it."""


def compute_squared_errors(prediction: Array, gt: Array, backend: ArrayBackend) -> Array:
    """Return the (H, W) squared errors, averaged over the planes."""
    xp = backend.namespace
    squared_errors = xp.zeros(gt.shape[1:], dtype=xp.float32, device=gt.device)
    for prediction_plane, gt_plane in zip(prediction, gt, strict=True):
        difference = prediction_plane - gt_plane
        squared_errors += xp.square(difference, out=difference)
    squared_errors /= len(gt)
    return squared_errors


def convert_mse_to_psnr(mse: float, data_range: float = 1.0) -> float:
    """Return the PSNR in dB for a mean squared error. It is infinite if `mse` is 0."""
    return math.inf if mse == 0 else 10 * math.log10(data_range**2 / mse)


def compute_ssim_sums(
    prediction: Array, gt: Array, data_range: float, mask: Array | None, backend: ArrayBackend
) -> tuple[list[Array], Array]:
    """Return the sum of the SSIM map in each strip of each plane, and the number of summed values.

    The results are scalars of `backend`, so that a caller can read them together with others. Only the pixels where
    the boolean (H, W) `mask` is true are included.

    Raises:
        UdcsitError: If the frames are smaller than the window.
    """
    plane_count, height, width = gt.shape
    margin = 2 * WINDOW_RADIUS
    if min(height, width) <= margin:
        raise UdcsitError(f"SSIM needs frames of at least 11×11; got {height}×{width}")
    strip_height = max(32, backend.strip_pixel_count // width)
    strip_sums = []
    for top in range(0, height - margin, strip_height):
        rows = slice(top, top + strip_height + margin)
        for prediction_plane, gt_plane in zip(prediction, gt, strict=True):
            similarity = _compute_ssim_map(prediction_plane[rows], gt_plane[rows], data_range, backend)[_INTERIOR]
            if mask is None:
                strip_sums.append(similarity.sum())
            else:
                strip_sums.append(backend.sum_selected(similarity, mask[rows][_INTERIOR]))
    xp = backend.namespace
    if mask is None:
        pixel_count = xp.full((), (height - margin) * (width - margin), dtype=xp.int64, device=gt.device)
    else:
        pixel_count = xp.count_nonzero(mask[_INTERIOR])
    return strip_sums, plane_count * pixel_count


def compute_mean_ssim(strip_sums: list[float], value_count: float) -> float:
    """Return the SSIM from the values of `compute_ssim_sums`, or NaN if the mask is empty.

    Raises:
        UdcsitError: If a sum is not finite.
    """
    total = sum(strip_sums)
    validate_finite(total)
    return total / value_count if value_count else math.nan


def validate_finite(result: float) -> None:
    """Raise UdcsitError if `result`, which depends on every value of both frames, is NaN or infinite."""
    if not math.isfinite(result):
        raise UdcsitError("pred or gt contains NaN or infinite values")


def _compute_ssim_map(x: Array, y: Array, data_range: float, backend: ArrayBackend) -> Array:
    """Return the SSIM of two planes at each pixel. In terms of x + y and x − y, it takes four filters, not five."""
    xp = backend.namespace
    sum_squared_mean, sum_variance = _compute_local_moments(x + y, backend)
    difference_squared_mean, difference_variance = _compute_local_moments(x - y, backend)
    sum_squared_mean += 2 * (LUMINANCE_CONSTANT * data_range) ** 2
    sum_variance += 2 * (CONTRAST_CONSTANT * data_range) ** 2
    numerator = sum_squared_mean - difference_squared_mean
    numerator *= sum_variance - difference_variance
    denominator = xp.add(sum_squared_mean, difference_squared_mean, out=sum_squared_mean)
    denominator *= xp.add(sum_variance, difference_variance, out=sum_variance)
    return xp.divide(numerator, denominator, out=numerator)


def _compute_local_moments(values: Array, backend: ArrayBackend) -> tuple[Array, Array]:
    """Return the squared local mean and the local variance. `values` is overwritten."""
    xp = backend.namespace
    # Without this offset, float32 cancellation loses the variance of flat, bright areas.
    offset = values[::8, ::8].mean()
    values -= offset
    mean = backend.apply_gaussian_filter(values, WINDOW_RADIUS, WINDOW_SIGMA)
    variance = backend.apply_gaussian_filter(xp.square(values, out=values), WINDOW_RADIUS, WINDOW_SIGMA)
    variance -= xp.square(mean, out=values)
    mean += offset
    return xp.square(mean, out=mean), variance
