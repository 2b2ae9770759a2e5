"""Pairs with a known alignment, generated from 8-bit previews of real pairs, for tests and benchmarks."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from udcsit_builder.alignment.result import make_rigid_homography
from udcsit_datasets.image import bayer
from udcsit_datasets.image.filters import apply_gaussian_blur, resize_plane

CAPTURE_SHAPE = (2016, 1512)
_WHITE_BALANCE_GAINS = np.array([1.9, 1.0, 1.9], np.float32)[:, None, None]


def _read_preview_planes(path: Path) -> np.ndarray:
    """Invert a preview's gamma and white balance, which approximates its uint16 Bayer planes."""
    rgb = cv2.imread(str(path))[..., ::-1].transpose(2, 0, 1).astype(np.float32)
    raw_values = np.rint((rgb / 255) ** 2.2 / _WHITE_BALANCE_GAINS * 1023).astype(np.uint16)
    return raw_values[list(bayer.PLANE_CHANNELS)]


def read_previews(directory: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Yield (id, gt, lq) for the PNG files under `GT/` and `input/`, as approximate uint16 planes, sorted by id."""
    for gt_path in sorted((directory / "GT").glob("*.png"), key=lambda path: int(path.stem)):
        yield gt_path.stem, _read_preview_planes(gt_path), _read_preview_planes(directory / "input" / gt_path.name)


def crop_with_shift(
    gt: np.ndarray, lq: np.ndarray, shift: tuple[int, int], margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """Crop an aligned pair by `margin` per side, so that it has the integer `shift`. No pixel is resampled."""
    height, width = (length - 2 * margin for length in gt.shape[1:])

    def crop_frame(frame: np.ndarray, top: int, left: int) -> np.ndarray:
        return frame[:, top : top + height, left : left + width].copy()

    dy, dx = shift
    return crop_frame(gt, margin, margin), crop_frame(lq, margin - dy, margin - dx)


def sample_homography(
    rng: np.random.Generator, max_rotation: float = 0, shape: tuple[int, int] = CAPTURE_SHAPE
) -> np.ndarray:
    """Sample a homography with a shift of up to ±24 px and a rotation of up to ±`max_rotation`.

    Unless `max_rotation` is 0, it also has a tilt that moves the corners by up to 2 px.
    """
    origin_to_center = make_rigid_homography(shape, ((shape[0] - 1) / 2, (shape[1] - 1) / 2))
    tilt = np.eye(3)
    if max_rotation:
        tilt[2, :2] = rng.uniform(-4, 4, 2) / shape[0] ** 2
    shift = tuple(rng.uniform(-24, 24, 2))
    angle = rng.uniform(-max_rotation, max_rotation)
    return make_rigid_homography(shape, shift, angle) @ origin_to_center @ tilt @ np.linalg.inv(origin_to_center)


def simulate_displaced_capture(
    gt: np.ndarray,
    lq: np.ndarray,
    homography: np.ndarray,
    rng: np.random.Generator,
    shape: tuple[int, int] = CAPTURE_SHAPE,
) -> tuple[np.ndarray, np.ndarray]:
    """Simulate a capture of `shape` whose input is displaced by exactly `homography`.

    The previews themselves are aligned only to 0.3 px, which enlarging would make 1.4 px. The input is therefore the
    GT's scene, blurred and attenuated, plus the real input's flare. Each frame gets its own shot noise, and both get
    the same fixed-pattern noise and hot pixels.
    """
    gt = gt.astype(np.float32)
    lq = lq.astype(np.float32)
    transmittance = float(np.median((lq.mean(0) + 1) / (gt.mean(0) + 1)))
    blur_sigma = rng.uniform(1.0, 2.5)
    captured_gt, captured_lq = np.empty((2, len(gt), *shape), np.uint16)
    for plane_index, (gt_plane, lq_plane) in enumerate(zip(gt, lq, strict=True)):
        gt_light = resize_plane(gt_plane, shape)
        flare = resize_plane(apply_gaussian_blur(np.maximum(lq_plane - transmittance * gt_plane, 0), 1.5), shape)
        lq_light = apply_gaussian_blur(transmittance * gt_light, blur_sigma) + flare
        # The interpolation is linear, since OpenCV's cubic kernel itself shifts an image by up to 0.05 px.
        lq_light = cv2.warpPerspective(lq_light, homography, shape[::-1], borderMode=cv2.BORDER_REFLECT)
        fixed_pattern = 3 * rng.standard_normal(shape, np.float32)
        is_hot_pixel = rng.random(shape, np.float32) < 2e-4
        fixed_pattern[is_hot_pixel] = 600
        for frame, light, gain in ((captured_gt, gt_light, 0.3), (captured_lq, lq_light, 1.0)):
            shot_noise = np.sqrt(gain * light.clip(0) + 4 * gain) * rng.standard_normal(shape, np.float32)
            frame[plane_index] = np.rint(light + shot_noise + fixed_pattern).clip(0, 1023)
    return captured_gt, captured_lq
