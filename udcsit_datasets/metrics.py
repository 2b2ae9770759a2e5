"""PSNR and SSIM of (C, H, W) frames, and of batches of them."""

import math
from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from .errors import UdcsitError
from .image.visualization import to_numpy
from .scoring import formulas
from .scoring.backend import NUMPY_BACKEND

__all__ = ["psnr", "ssim"]

_MAX_UNIT_RANGE_VALUE = 16
"""A GT above this has raw values or 0..255. Noise and HDR highlights may exceed 1."""


def psnr(pred: ArrayLike, gt: ArrayLike, *, data_range: float = 1.0, mask: np.ndarray | None = None) -> float:
    """Compute the peak signal-to-noise ratio from one mean squared error over all planes.

    Args:
        pred: The prediction, as a (C, H, W) or (N, C, H, W) array or tensor. It is not clamped.
        gt: The ground truth, of the same shape.
        data_range: The value of white. It is required unless the frames are floats in 0..1.
        mask: An (H, W) array, or (N, H, W) or (N, 1, H, W) for a batch. Only its nonzero pixels are included,
            and the mean omits a frame that has none.

    Returns:
        The ratio in dB, which is infinite for equal frames. For a batch, the mean of its frames' ratios, as in
        `evaluate`.

    Raises:
        UdcsitError: If the shapes differ, or the values are NaN, infinite, or raw without `data_range`.

    Example:
        >>> round(metrics.psnr(np.full((4, 16, 16), 0.5), np.full((4, 16, 16), 0.6)), 3)
        20.0
    """
    return _compute_batch_mean(_compute_psnr, pred, gt, data_range, mask)


def ssim(pred: ArrayLike, gt: ArrayLike, *, data_range: float = 1.0, mask: np.ndarray | None = None) -> float:
    """Compute the structural similarity, with an 11×11 Gaussian window (σ 1.5) and without the border.

    Args:
        pred: The prediction, as a (C, H, W) or (N, C, H, W) array or tensor. It is not clamped.
        gt: The ground truth, of the same shape.
        data_range: The value of white. It is required unless the frames are floats in 0..1.
        mask: An (H, W) array, or (N, H, W) or (N, 1, H, W) for a batch. Only its nonzero pixels are included,
            and the mean omits a frame that has none.

    Returns:
        The mean over all planes and frames, which is 1 for equal frames.

    Raises:
        UdcsitError: If the shapes differ or are smaller than 11×11, or the values are NaN, infinite, or raw
            without `data_range`.

    Example:
        >>> round(metrics.ssim(np.full((4, 16, 16), 0.5), np.full((4, 16, 16), 0.6)), 3)
        0.984
    """
    return _compute_batch_mean(_compute_ssim, pred, gt, data_range, mask)


def _compute_psnr(pred: np.ndarray, gt: np.ndarray, data_range: float, mask: np.ndarray | None) -> float:
    squared_errors = formulas.compute_squared_errors(pred, gt, NUMPY_BACKEND)
    formulas.validate_finite(float(squared_errors.max()))
    if mask is not None:
        squared_errors = squared_errors[mask]
    return formulas.convert_mse_to_psnr(float(squared_errors.mean(dtype=np.float64)), data_range)


def _compute_ssim(pred: np.ndarray, gt: np.ndarray, data_range: float, mask: np.ndarray | None) -> float:
    strip_sums, value_count = formulas.compute_ssim_sums(pred, gt, data_range, mask, NUMPY_BACKEND)
    return formulas.compute_mean_ssim(NUMPY_BACKEND.read_scalars(strip_sums), float(value_count))


def _compute_batch_mean(compute_score: Callable[..., float], pred: Any, gt: Any, data_range: float, mask: Any) -> float:
    """Return the mean score of the frames whose mask selects pixels, or NaN if there are none."""
    pred, gt = _prepare_batches(pred, gt, data_range)
    masks = _prepare_masks(mask, len(gt), gt.shape[-2:])
    scores = [
        compute_score(pred_frame, gt_frame, data_range, frame_mask)
        for pred_frame, gt_frame, frame_mask in zip(pred, gt, masks, strict=True)
        if frame_mask is None or frame_mask.any()
    ]
    scores = [score for score in scores if not math.isnan(score)]  # SSIM ignores the border of a mask.
    return sum(scores) / len(scores) if scores else math.nan


def _prepare_batches(pred: Any, gt: Any, data_range: float) -> tuple[np.ndarray, np.ndarray]:
    """Validate `pred` and `gt`, and return them as (N, C, H, W) float32 arrays."""
    if not isinstance(data_range, SupportsFloat) or not 0 < data_range < math.inf:
        raise UdcsitError(f"data_range={data_range!r} is not valid; pass the value of white, such as 1 or 1023")
    arrays = [to_numpy(pred), to_numpy(gt)]
    pred, gt = (array[None] if array.ndim == 3 else array for array in arrays)
    if pred.shape != gt.shape or gt.ndim != 4 or gt.shape[1] > 4 or gt.size == 0:
        raise UdcsitError(
            "pred and gt must have the same (C, H, W) or (N, C, H, W) shape, with C <= 4 and no empty axis; "
            f"got {arrays[0].shape} and {arrays[1].shape}"
        )
    if data_range == 1 and (pred.dtype.kind != "f" or gt.dtype.kind != "f"):
        raise UdcsitError(
            f"pred and gt must be floats in 0..1; got {pred.dtype} and {gt.dtype}. For integers, pass data_range"
        )
    if data_range == 1 and _MAX_UNIT_RANGE_VALUE < (maximum := gt[..., ::8, :].max()) < math.inf:
        raise UdcsitError(f"gt must be in 0..1; got the value {maximum:g}. For another range, pass data_range")
    return pred.astype(np.float32, copy=False), gt.astype(np.float32, copy=False)


def _prepare_masks(mask: Any, frame_count: int, size: tuple[int, ...]) -> list[np.ndarray | None]:
    """Validate `mask`, and return a boolean array of the shape `size`, or None, for each frame."""
    if mask is None:
        return [None] * frame_count
    mask = to_numpy(mask)
    mask_count = math.prod(mask.shape[:-2])
    if mask.shape[-2:] != size or mask_count not in (1, frame_count) or math.prod(mask.shape[1:-2]) != 1:
        raise UdcsitError(f"mask must have the shape {size} or {(frame_count, *size)}; got {mask.shape}")
    return list(np.broadcast_to(mask.reshape(-1, *size) != 0, (frame_count, *size)))
