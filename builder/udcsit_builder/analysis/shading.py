"""Estimation of one pair's shading: the display's gain, which varies smoothly across the frame.

Without flare, the input is modeled as gain × (GT + haze). The logarithm of the gain is a polynomial. The haze is the
light that the display scatters widely: a weighted sum of the differences between blurs of the GT and the GT. The two
are fitted together, since haze would otherwise be mistaken for a high gain in the dark parts of a scene.
"""

from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
from numpy.polynomial import legendre

from udcsit_datasets.image.filters import apply_gaussian_blur

from .planes import resize_bilinear

_GRID_LENGTH = 32
"""The fit uses the means of grid cells, with this many along the frame's longer side."""
_MAX_DEGREE = 4
_Y_DEGREES, _X_DEGREES = np.nonzero(np.add.outer(range(_MAX_DEGREE + 1), range(_MAX_DEGREE + 1)) <= _MAX_DEGREE)
"""The degrees of each term of the polynomial."""
_MAX_LOG_GAIN = 2.0
"""Bounds the gain relative to the transmittance, for frames that do not match."""

# Lengths, in grid cells.
_HAZE_SIGMAS = (1.0, 3.0)
_TAIL_SIGMAS = (3.0, 9.0)
_SOURCE_RADIUS = 5
"""Grid cells within this distance of a saturated one have a reduced weight, since they probably contain flare."""

_MAX_FLARE_FREE_GAIN = 1.3
"""The highest gain, relative to the transmittance, that shading alone explains."""

# The loss.
_LOSS_SCALES = (8, 4, 2, 1, 1)
"""The scale of the Geman-McClure loss in each Gauss-Newton iteration, in units of a grid cell's tolerance."""
_NEGATIVE_RESIDUAL_SCALE = 3
"""Flare only adds light, so a negative residual must be this many times larger than a positive one to be an outlier."""
_RELATIVE_TOLERANCE = 0.02
_ABSOLUTE_TOLERANCE = 2e-3
_GAIN_PENALTIES = 1e-3 + 10.0 * (_Y_DEGREES + _X_DEGREES) ** 4
"""The weight of each squared coefficient. It keeps the polynomial smooth where flare or darkness leaves no data."""
_ADDITIVE_PENALTY = 10.0


@dataclass(frozen=True)
class Shading:
    """The input that a GT gives without flare or fine blur is `gain` × (GT + `haze`). Both are (H, W) float32."""

    gain: np.ndarray
    haze: np.ndarray


def estimate_transmittance(gt_gray: np.ndarray, lq_gray: np.ndarray) -> float:
    """Estimate the display's transmittance from two (H, W) planes. Most pixels have no flare, so use their median."""
    ratios = (lq_gray[::4, ::4] + 1e-4) / (gt_gray[::4, ::4] + 1e-4)
    return float(np.median(ratios))


def estimate_shading(gt_gray: np.ndarray, lq_gray: np.ndarray, is_saturated: np.ndarray) -> Shading:
    """Fit the gain and the haze robustly to an aligned pair.

    Args:
        gt_gray: The (H, W) float32 GT, from 0 to 1.
        lq_gray: The (H, W) float32 input, from 0 to 1.
        is_saturated: An (H, W) mask of the pixels that are saturated in either frame.
    """
    shape = gt_gray.shape
    scale = min(1, _GRID_LENGTH / max(shape))
    grid_shape = tuple(max(1, round(length * scale)) for length in shape)
    planes = cv2.merge([gt_gray, lq_gray, is_saturated.astype(np.float32)])
    gt_grid, lq_grid, saturated_fraction = cv2.split(cv2.resize(planes, grid_shape[::-1], interpolation=cv2.INTER_AREA))
    transmittance = estimate_transmittance(gt_gray, lq_gray)
    lq_grid /= transmittance
    is_unsaturated = saturated_fraction <= 0
    source_distance = cv2.distanceTransform(is_unsaturated.view(np.uint8), cv2.DIST_L2, 5)
    cell_scales = np.minimum(source_distance / _SOURCE_RADIUS, 1)

    uniform_haze = np.full_like(gt_grid, gt_grid.mean())
    blurs = np.stack([*(apply_gaussian_blur(gt_grid, sigma) for sigma in _HAZE_SIGMAS), uniform_haze])
    # The faint tails of flare are as smooth as shading. As terms of the fit, blurs of the obvious flare absorb them.
    obvious_flare = np.maximum(lq_grid - _MAX_FLARE_FREE_GAIN * blurs[0] - 0.1 * uniform_haze, 0) + ~is_unsaturated
    tails = [apply_gaussian_blur(obvious_flare, sigma) for sigma in _TAIL_SIGMAS]
    additive_terms = np.stack([*(blurs - gt_grid), *tails])
    gain_coefficients, additive_weights = _fit_model(gt_grid, lq_grid, additive_terms, cell_scales)

    y_basis, x_basis = _compute_polynomial_basis(shape)
    log_gain = ((y_basis.T * gain_coefficients) @ x_basis).astype(np.float32)
    gain = transmittance * cv2.exp(log_gain.clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN))
    haze_weights = additive_weights[: len(blurs)]
    scattered_light = np.tensordot(haze_weights, blurs, axes=1).astype(np.float32)
    haze = resize_bilinear(scattered_light, shape) - float(haze_weights.sum()) * gt_gray
    return Shading(gain, haze)


@lru_cache(maxsize=8)
def _compute_polynomial_basis(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return each term's Legendre factors at the pixel centers of an (H, W) plane, as (terms, H) and (terms, W)."""
    y_basis, x_basis = (legendre.legvander((2 * np.arange(length) + 1) / length - 1, _MAX_DEGREE) for length in shape)
    return y_basis.T[_Y_DEGREES], x_basis.T[_X_DEGREES]


def _fit_model(
    gt_grid: np.ndarray, lq_grid: np.ndarray, additive_terms: np.ndarray, cell_scales: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit `lq_grid` as exp(polynomial) × (`gt_grid` + a weighted sum of the (N, H, W) `additive_terms`).

    The (H, W) `cell_scales` are the square roots of the grid cells' prior weights.

    Returns:
        The polynomial's coefficients, and the (N,) weights.
    """
    y_basis, x_basis = _compute_polynomial_basis(gt_grid.shape)
    gain_basis = (y_basis[:, :, None] * x_basis[:, None]).reshape(-1, gt_grid.size)
    additive_basis = additive_terms.reshape(-1, gt_grid.size).astype(np.float64)
    gt, lq, prior_scales = (plane.ravel().astype(np.float64) for plane in (gt_grid, lq_grid, cell_scales))
    penalties = np.diag(np.append(_GAIN_PENALTIES, [_ADDITIVE_PENALTY] * len(additive_basis)))
    parameters = np.zeros(len(penalties))
    jacobian = np.empty((len(parameters), gt_grid.size))
    gain_coefficients, additive_weights = np.split(parameters, [len(gain_basis)])  # views, which follow the updates
    for loss_scale in _LOSS_SCALES:
        gain = np.exp((gain_coefficients @ gain_basis).clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN))
        prediction = gain * (gt + additive_weights @ additive_basis)
        tolerance = _RELATIVE_TOLERANCE * (np.abs(prediction) + np.abs(lq)) / 2 + _ABSOLUTE_TOLERANCE
        residuals = (lq - prediction) / tolerance
        magnitudes = np.maximum(residuals, -residuals / _NEGATIVE_RESIDUAL_SCALE) / loss_scale
        # Each row of the least-squares system is scaled by the square root of its grid cell's weight.
        row_scales = prior_scales / (1 + np.square(magnitudes))
        derivative_scales = row_scales / tolerance
        np.multiply(gain_basis, prediction * derivative_scales, out=jacobian[: len(gain_basis)])
        np.multiply(additive_basis, gain * derivative_scales, out=jacobian[len(gain_basis) :])
        gradient = jacobian @ (row_scales * residuals) - penalties @ parameters
        parameters += np.linalg.solve(jacobian @ jacobian.T + penalties, gradient)
    return gain_coefficients, additive_weights
