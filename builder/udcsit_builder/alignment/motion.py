"""The parametric model of a frame's global motion, and its robust fit to tile displacements.

A point is (y, x) in normalized coordinates: relative to the frame's center, in units of half its diagonal. A
displacement is the (dy, dx) from the GT to the input, in px, and a field is one displacement for each of N points.

A motion is a vector of eight parameters, in px: the shift (dy, dx), then scale and rotation, then two each of shear
and tilt. For the small motions within a pair, it equals a homography to within 0.01 px.
"""

from typing import NamedTuple

import cv2
import numpy as np

from .correlation import locate_peaks, sample_surfaces

# Each motion model is identified by its parameter count.
TRANSLATION = 2
SIMILARITY = 4
HOMOGRAPHY = 8
_MODELS = (TRANSLATION, SIMILARITY, HOMOGRAPHY)

_COST_PER_PARAMETER = 3.0
_REWEIGHTING_ITERATIONS = 4
_MAX_ANCHORS = 12
_TRANSLATION_BONUS = 1.1
"""The factor on the support of a pure translation, which makes it win a near tie."""


def normalize_points(pixel_points: np.ndarray, frame_size: np.ndarray) -> np.ndarray:
    """Convert (N, 2) points (y, x) from px to normalized coordinates, in a frame of `frame_size` (H, W)."""
    center = (frame_size - 1) / 2
    half_diagonal = np.hypot(*frame_size) / 2
    return (pixel_points - center) / half_diagonal


def _compute_basis(points: np.ndarray) -> np.ndarray:
    """Compute the (N, 2, 8) displacements that one unit of each motion parameter causes at (N, 2) `points`."""
    y, x = points.T
    one = np.ones(len(points))
    zero = np.zeros(len(points))
    xy = x * y
    dy_terms = [one, zero, y, x, y, x, y * y, xy]
    dx_terms = [zero, one, x, -y, -x, y, xy, x * x]
    return np.array([dy_terms, dx_terms]).transpose(2, 0, 1)


def compute_field(points: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """Compute the (N, 2) displacements that `motion` causes at (N, 2) `points`."""
    return _compute_basis(points) @ motion


def compute_homography(motion: np.ndarray, frame_size: np.ndarray) -> np.ndarray:
    """Convert `motion` to the 3×3 matrix that maps (x, y, 1) from the GT to the input, for `frame_size` (H, W)."""
    gt_corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * (frame_size - 1)
    lq_corners = gt_corners + compute_field(normalize_points(gt_corners, frame_size), motion)
    return cv2.getPerspectiveTransform(gt_corners[:, ::-1].astype(np.float32), lq_corners[:, ::-1].astype(np.float32))


def generate_hypotheses(
    points: np.ndarray, anchor_indices: np.ndarray, anchor_displacements: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Generate the translation through each anchor tile, and the similarity through each pair of anchor tiles.

    Args:
        points: The (N, 2) centers of all tiles.
        anchor_indices: The (A,) indices of the anchors in `points`.
        anchor_displacements: The (A, 2) displacements of the anchors.

    Returns:
        The (K, N, 2) fields of the K hypotheses, and their (K,) deformations. A deformation is the displacement that
        rotation and scale cause at a corner of the frame, in px, and is 0 for a translation.
    """
    to_complex = np.array([1j, 1])
    positions = points @ to_complex
    displacements = anchor_displacements @ to_complex
    first, second = np.triu_indices(len(anchor_indices))
    first_positions = positions[anchor_indices[first]]
    baselines = first_positions - positions[anchor_indices[second]]
    gradients = (displacements[first] - displacements[second]) / np.where(baselines == 0, 1, baselines)
    fields = displacements[first, None] + gradients[:, None] * (positions - first_positions[:, None])
    return np.stack([fields.imag, fields.real], axis=-1), np.abs(gradients)


def find_consensus_offsets(points: np.ndarray, surfaces: np.ndarray, max_deformation: float) -> np.ndarray:
    """Return the (N, 2) integer offsets of the hypothesis that has the most support in the (N, S, S) `surfaces`.

    The anchors are the tiles with the highest peaks. Each tile's support is capped, so that a moving object cannot
    outweigh the background. A hypothesis whose deformation exceeds `max_deformation` px is rejected.
    """
    peak_heights = surfaces.max(axis=(1, 2))
    anchor_indices = np.argsort(-peak_heights, kind="stable")[:_MAX_ANCHORS]
    zero_offsets = np.zeros((len(anchor_indices), 2), int)
    anchor_offsets = locate_peaks(surfaces[anchor_indices], zero_offsets, radius=surfaces.shape[1] // 4)
    fields, deformations = generate_hypotheses(points, anchor_indices, anchor_offsets)
    offsets = np.rint(fields).astype(int)
    capped_heights = (sample_surfaces(surfaces, offsets) - 2).clip(0, 8)
    support = np.sqrt(capped_heights).sum(axis=1)
    support *= np.where(deformations == 0, _TRANSLATION_BONUS, deformations <= max_deformation)
    return offsets[support.argmax()]


def compute_median(values: np.ndarray) -> np.floating:
    """Compute the median of (N,) finite `values`. For a few dozen, `np.median` takes ten times as long."""
    sorted_values = np.sort(values)
    return (sorted_values[(len(values) - 1) // 2] + sorted_values[len(values) // 2]) / 2


class _ModelFit(NamedTuple):
    parameter_count: int
    motion: np.ndarray
    squared_residuals: np.ndarray


def fit_motion(
    points: np.ndarray,
    displacements: np.ndarray,
    weights: np.ndarray,
    initial_field: np.ndarray,
    max_parameters: int = HOMOGRAPHY,
) -> np.ndarray:
    """Fit the simplest motion that explains the displacements, by iteratively reweighted least squares.

    Args:
        points: The (N, 2) tile centers.
        displacements: The (N, 2) measured displacements.
        weights: The (N, 2, 2) matrices that are applied to the residuals, so that an edge constrains only its normal.
        initial_field: The (N, 2) expected displacements, which determine the initial outliers.
        max_parameters: The parameter count of the most general model to try.

    Returns:
        The (8,) motion. Parameters outside the selected model are 0.
    """
    tile_count = len(points)
    design = weights @ _compute_basis(points)
    target = (weights @ displacements[..., None])[..., 0]
    initial_residuals = weights @ (displacements - initial_field)[..., None]
    squared_residuals = np.square(initial_residuals).sum(axis=(1, 2))
    squared_weights = np.square(weights).sum(axis=(1, 2))
    min_variance = 1e-4 * squared_weights.mean() + 1e-12

    fits = []
    for parameter_count in _MODELS:
        if parameter_count == TRANSLATION or parameter_count <= min(tile_count, max_parameters):
            fit = _fit_model(design[..., :parameter_count], target, squared_residuals, min_variance)
            fits.append(fit)
            squared_residuals = np.minimum(squared_residuals, fit.squared_residuals)

    variance = min(
        compute_median(fit.squared_residuals) * tile_count / max(tile_count - fit.parameter_count / 2, 1)
        for fit in fits
    )
    loss_scale = 3 * (variance + min_variance)
    costs = [
        3 * np.log1p(fit.squared_residuals / loss_scale).sum() + _COST_PER_PARAMETER * fit.parameter_count
        for fit in fits
    ]
    return fits[int(np.argmin(costs))].motion


def _fit_model(design: np.ndarray, target: np.ndarray, squared_residuals: np.ndarray, min_variance: float) -> _ModelFit:
    """Fit the (N, 2, P) `design` to the (N, 2) `target` with Cauchy weights, from initial (N,) `squared_residuals`."""
    parameter_count = design.shape[-1]
    rows = design.reshape(-1, parameter_count)
    median_index = len(squared_residuals) // 2
    regularization = 1e-9 * np.eye(parameter_count)
    target_values = target.ravel()
    for _ in range(_REWEIGHTING_ITERATIONS):
        variance = np.sort(squared_residuals)[median_index] + min_variance
        weighted_rows = rows.T / (1 + squared_residuals / (2 * variance)).repeat(2)
        normal_matrix = weighted_rows @ rows + regularization
        parameters = np.linalg.solve(normal_matrix, weighted_rows @ target_values)
        squared_components = np.square(target - design @ parameters)
        squared_residuals = squared_components[:, 0] + squared_components[:, 1]
    motion = np.concatenate([parameters, np.zeros(HOMOGRAPHY - parameter_count)])
    return _ModelFit(parameter_count, motion, squared_residuals)


def estimate_shift_error(
    points: np.ndarray, displacements: np.ndarray, weights: np.ndarray, motion: np.ndarray
) -> float:
    """Estimate the standard error of a fitted motion's shift in its least constrained direction, in px.

    The arrays are as in `fit_motion`, and `weights` must convert residuals to standard errors.
    """
    parameter_count = next(count for count in _MODELS if not motion[count:].any())
    basis = _compute_basis(points)
    design = (weights @ basis)[..., :parameter_count].reshape(-1, parameter_count)
    residuals = displacements - basis @ motion
    whitened_residuals = (weights @ residuals[..., None]).ravel()
    constraint_count = int(design.any(axis=1).sum())
    degrees_of_freedom = max(1, constraint_count - parameter_count)
    dispersion = max(1, float(whitened_residuals @ whitened_residuals) / degrees_of_freedom)
    covariance = np.linalg.inv(design.T @ design + 1e-4 * np.eye(parameter_count))
    max_variance = np.linalg.eigvalsh(covariance[:2, :2])[1]
    return float(np.sqrt(dispersion * max_variance))
