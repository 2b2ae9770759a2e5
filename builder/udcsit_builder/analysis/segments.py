"""Detection, sampling and rasterization of line segments.

N segments are an (N, 2, 2) float32 array of their endpoints (x, y), in px of the analyzed plane. Lengths are in px at
`ANALYSIS_LENGTH`.
"""

import cv2
import numpy as np

from .planes import compute_length_scale

_MAX_GAP = 4
SAMPLE_FRACTIONS = np.linspace(0, 1, 96, dtype=np.float32)
"""The positions at which a segment is sampled, as fractions of its length."""
_ENDPOINT_WEIGHTS = np.stack([1 - SAMPLE_FRACTIONS, SAMPLE_FRACTIONS], axis=1)
_ENDPOINT_SIGNS = np.array([[-1], [1]], np.float32)


def detect_segments(mask: np.ndarray, min_length: int) -> np.ndarray:
    """Return the segments of at least `min_length` in an (H, W) mask."""
    pixel_count = max(8, round(min_length * compute_length_scale(mask.shape)))
    segments = None
    if np.count_nonzero(mask) >= pixel_count:
        segments = cv2.HoughLinesP(mask.view(np.uint8), 1, np.pi / 90, pixel_count, None, pixel_count, _MAX_GAP)
    if segments is None:
        return np.zeros((0, 2, 2), np.float32)
    return segments.reshape(-1, 2, 2).astype(np.float32)


def compute_lengths(segments: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return the (N,) lengths of `segments` in a plane of `shape` (H, W)."""
    vectors = segments[:, 1] - segments[:, 0]
    return np.hypot(*vectors.T) / compute_length_scale(shape)


def compute_directions(segments: np.ndarray) -> np.ndarray:
    """Return the (N, 2) unit vectors along `segments`."""
    vectors = segments[:, 1] - segments[:, 0]
    return vectors / np.hypot(*vectors.T)[:, None]


def extend_segments(segments: np.ndarray, extension: float, shape: tuple[int, ...]) -> np.ndarray:
    """Move both endpoints of `segments` in a plane of `shape` (H, W) outward by the length `extension`."""
    offsets = extension * compute_length_scale(shape) * compute_directions(segments)
    return segments + offsets[:, None] * _ENDPOINT_SIGNS


def sample_segments(plane: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Sample an (H, W) plane along `segments`, as (N, samples). Samples outside the plane are infinite."""
    points = _ENDPOINT_WEIGHTS @ segments.astype(np.float32, copy=False)
    if not len(points):
        return points[..., 0]
    return cv2.remap(plane, points, None, cv2.INTER_NEAREST, borderValue=np.inf)


def rasterize_segments(segments: np.ndarray, shape: tuple[int, ...], thickness: int, extension: float) -> np.ndarray:
    """Return a mask of `shape` (H, W) that is true on `segments`, which are first extended by `extension`."""
    endpoints = np.rint(extend_segments(segments, extension, shape)).astype(np.int32)
    return cv2.polylines(np.zeros(shape, np.uint8), list(endpoints), False, 1, thickness).view(bool)
