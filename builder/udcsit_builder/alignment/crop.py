"""Cropping and resampling of a pair's frames to their aligned region."""

import cv2
import numpy as np

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.image import bayer

from .result import Alignment, make_rigid_homography

type Size = tuple[int, int]
"""A (height, width), in px."""


def compute_crop_size(shape: Size, max_shift: int, requested: Size | None = None) -> Size:
    """Return the (height, width) of a centered crop that leaves a margin of `max_shift` px in a frame of `shape`.

    The size is `requested` if that is given, and otherwise the largest multiple of 256 (32 for small frames).

    Raises:
        UdcsitError: If the crop and its margins do not fit in the frame.
    """
    max_height = shape[0] - 2 * max_shift
    max_width = shape[1] - 2 * max_shift
    step = 256 if min(max_height, max_width) >= 512 else 32
    size = requested or (max_height // step * step, max_width // step * step)
    if min(size) < 1 or size[0] > max_height or size[1] > max_width:
        description = f"a crop of {size[0]}×{size[1]}" if requested else "a crop"
        raise UdcsitError(
            f"frames of {shape[0]}×{shape[1]} are too small for {description} and shifts of ±{max_shift}; "
            "lower --max-shift or --crop, or use --align none"
        )
    return size


def compute_crop_origin(shape: tuple[int, ...], size: Size, shift: tuple[int, int] = (0, 0)) -> tuple[int, int]:
    """Compute the (top, left) of a centered crop of `size` in a frame of `shape` (..., H, W), plus `shift` (dy, dx)."""
    top = (shape[-2] - size[0]) // 2 + shift[0]
    left = (shape[-1] - size[1]) // 2 + shift[1]
    return top, left


def crop_center(frame: np.ndarray, size: Size, shift: tuple[int, int] = (0, 0)) -> np.ndarray:
    """Return a view of the centered crop of `size` in a (..., H, W) frame, offset by `shift` (dy, dx) px."""
    top, left = compute_crop_origin(frame.shape, size, shift)
    return frame[..., top : top + size[0], left : left + size[1]]


def warp_gt_to_crop(
    gt: np.ndarray, size: Size, alignment: Alignment, model: str, bayer_cell: bayer.BayerCell, white_level: float
) -> np.ndarray | None:
    """Resample the GT once, onto the input's crop at `alignment.whole_shift`.

    Args:
        gt: The (C, H, W) frame.
        size: The crop's (height, width).
        alignment: The motion from the GT to the input.
        model: "rigid" uses only the alignment's shift and rotation. Any other value uses its homography.
        bayer_cell: The Bayer cell of the planes, or None if they are not Bayer planes.
        white_level: The limit for interpolation overshoot, unless a plane's own maximum is higher.

    Returns:
        A (C, height, width) array of the GT's dtype, or None if the crop extends outside the GT.
    """
    shape = alignment.shape
    gt_to_lq = alignment.homography
    if model == "rigid":
        gt_to_lq = make_rigid_homography(shape, alignment.shift, alignment.rotation)
    crop_origin = compute_crop_origin(shape, size, alignment.whole_shift)
    crop_to_gt = np.linalg.inv(gt_to_lq) @ make_rigid_homography(shape, crop_origin)

    crop_corners = np.array([[[x, y] for x in (0, size[1] - 1) for y in (0, size[0] - 1)]], float)
    gt_corners = cv2.perspectiveTransform(crop_corners, crop_to_gt)[0]
    upper_bounds = np.array(shape[::-1]) - 0.5
    if (gt_corners < -0.5).any() or (gt_corners > upper_bounds).any():
        return None

    warped = np.empty((len(gt), *size), gt.dtype)
    plane_offsets = bayer.get_plane_offsets(bayer_cell) if bayer_cell else [(0.5, 0.5) for _ in gt]
    for index, (y, x) in enumerate(plane_offsets):
        # A Bayer plane's samples are offset by a quarter of a packed pixel from the center of their Bayer cell.
        plane_to_cell = make_rigid_homography(shape, (y / 2 - 0.25, x / 2 - 0.25))
        plane = cv2.warpPerspective(
            gt[index],
            np.linalg.inv(plane_to_cell) @ crop_to_gt @ plane_to_cell,
            size[::-1],
            flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REFLECT,
        )
        warped[index] = plane.clip(0, max(white_level, gt[index].max()))
    return warped
