"""Selection of the regions in which a pair's alignment is easiest to inspect."""

from collections.abc import Sequence

import cv2
import numpy as np

from udcsit_datasets.image.filters import compute_local_mean, resize_plane

_CELLS_PER_WINDOW = 12
_SUPPRESSION_RADIUS = 0.4
"""The distance over which scores are lowered around a selected window, as a fraction of the frame's longer side."""


def select_close_up_corners(
    gray_images: Sequence[np.ndarray], frame_shape: Sequence[int], window_size: int, count: int
) -> list[tuple[int, int]]:
    """Select well-separated square windows in which every image has edges in two directions.

    Args:
        gray_images: 2D grayscale images of the pair's frames, at any resolution.
        frame_shape: The frames' (H, W).
        window_size: The side of a window, in frame pixels.
        count: The maximum number of windows.

    Returns:
        Each window's (top, left) in frame pixels, best first and without duplicates.
    """
    scale = _CELLS_PER_WINDOW / window_size
    grid_shape = tuple(max(1, round(length * scale)) for length in frame_shape)
    corner_responses = []
    for image in gray_images:
        min_eigenvalues = cv2.cornerMinEigenVal(image, 3).clip(0)
        corner_responses.append(resize_plane(np.sqrt(min_eigenvalues), grid_shape))
    scores = compute_local_mean(np.min(corner_responses, axis=0), 9) + 1e-6

    grid_y, grid_x = np.indices(grid_shape)
    max_corner = np.subtract(frame_shape, window_size)
    corners = []
    for _ in range(count):
        center = np.array(np.unravel_index(scores.argmax(), grid_shape))
        corner = (center + 0.5) / scale - window_size / 2
        top, left = corner.clip(0, max_corner).astype(int).tolist()
        corners.append((top, left))
        distances = np.hypot(grid_y - center[0], grid_x - center[1])
        scores *= (distances / (_SUPPRESSION_RADIUS * max(grid_shape))).clip(max=1) ** 2
    return list(dict.fromkeys(corners))
