"""Operations on the (H, W) planes and masks in which the flare types are detected."""

import cv2
import numpy as np

ANALYSIS_LENGTH = 224
"""Flare types are detected with the frame's longer side at this length, in px, unless the frame is smaller."""


def compute_length_scale(shape: tuple[int, ...]) -> float:
    """Return the factor that converts a length in px at `ANALYSIS_LENGTH` to px of a plane of `shape` (H, W)."""
    return max(shape) / ANALYSIS_LENGTH


def compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Compute each pixel's distance to the nearest true pixel of an (H, W) mask, in px at `ANALYSIS_LENGTH`."""
    return scale_distances(cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5))


def scale_distances(distances: np.ndarray) -> np.ndarray:
    """Convert an (H, W) distance transform to px at `ANALYSIS_LENGTH`. The result is finite even for an empty mask."""
    return distances.clip(0, 1e4) / compute_length_scale(distances.shape)


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate an (H, W) boolean mask by `radius` px along each axis."""
    kernel = cv2.getStructuringElement(cv2.MORPH_RECT, (2 * radius + 1, 2 * radius + 1))
    return cv2.dilate(mask.view(np.uint8), kernel).view(bool)


def find_bounding_box(mask: np.ndarray) -> tuple[slice, slice]:
    """Return the rows and columns of the smallest rectangle that contains the true pixels of an (H, W) mask."""
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return slice(top, top + height), slice(left, left + width)


def resize_bilinear(plane: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Enlarge an (h, w) plane to `shape` (H, W). Unlike `resize_plane`, this stays within the plane's range."""
    return cv2.resize(plane, shape[::-1], interpolation=cv2.INTER_LINEAR)


def compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return the element below which `fraction` of `values` lie. This has far less overhead than `np.quantile`."""
    index = int(fraction * values.size)
    return float(np.partition(values, index, axis=None)[index])
