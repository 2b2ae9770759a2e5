"""Procedural indoor and outdoor scenes with lamps, for the demo dataset."""

from typing import Any

import cv2
import numpy as np

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.bayer import PLANE_CHANNELS
from udcsit_datasets.image.filters import apply_gaussian_blur, resize_plane
from udcsit_datasets.labels import CLASS_NAMES

CAPTURE_SHAPE = (512, 384)
"""The (height, width) of a frame that is cropped from a scene, in px."""
SCENE_MARGIN = 20
"""The margin around that crop, in px, and therefore the largest shift between the frames of a pair."""
SCENE_ENCODING = Encoding.create_default(4)

_EXPOSURES = {"no_distinction": 0.3, "day": 0.45, "night": 0.06}
_SKY_COLOR = (0.5, 0.7, 1.0)


def draw_scene(scene_number: int, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Any]]:
    """Draw a scene, and choose its labels so that they vary with `scene_number`.

    Returns:
        The (4, H, W) Bayer planes of linear light, including the margins, and the label indices by name. The white
        level is 1, and lamps far exceed it. The scene has no flare: its flare labels say which types to add.
    """
    height, width = (length + 2 * SCENE_MARGIN for length in CAPTURE_SHAPE)
    time_index = scene_number % 3
    time_of_day = CLASS_NAMES["time_of_day"][time_index]
    is_outdoor = time_of_day != "no_distinction" and rng.random() < 0.7
    rgb = np.empty((height, width, 3), np.float32)
    rgb[:] = _SKY_COLOR if is_outdoor else rng.uniform(0.6, 0.9, 3)
    _draw_boxes(rgb, rng)
    _apply_texture(rgb, rng)
    rgb *= _EXPOSURES[time_of_day]
    lamp_count = 0 if scene_number % 8 == 0 else int(rng.integers(1, 4))
    for _ in range(lamp_count):
        _draw_lamp(rgb, rng)

    planes = [
        apply_gaussian_blur(rgb[..., channel] / SCENE_ENCODING.white_balance[channel], 0.6)
        for channel in PLANE_CHANNELS
    ]
    labels = {
        "environment": int(is_outdoor),
        "time_of_day": time_index,
        "light_source": CLASS_NAMES["light_source"].index(_choose_light_source(time_of_day, lamp_count)),
        "glare": lamp_count > 0 and scene_number % 5 != 1,
        "shimmer": lamp_count > 0 and scene_number % 5 != 2,
        "streak": scene_number % 2 == 1,
    }
    return np.stack(planes), labels


def _draw_boxes(rgb: np.ndarray, rng: np.random.Generator) -> None:
    """Draw gridded rectangles, which represent buildings or furniture, on an (H, W, 3) image from far to near."""
    height, width = rgb.shape[:2]
    for top_fraction in np.sort(rng.uniform(0.25, 0.8, 12)):
        left_fraction = rng.uniform(-0.1, 0.9)
        width_fraction = rng.uniform(0.12, 0.35)
        rows = slice(int(top_fraction * height), int((top_fraction + 0.4) * height))
        columns = slice(max(0, int(left_fraction * width)), int((left_fraction + width_fraction) * width))
        box = rgb[rows, columns]
        brightness = rng.uniform(0.2, 0.8)
        box[:] = brightness * rng.uniform(0.55, 1, 3)
        row_mask = _generate_square_wave(box.shape[0], rng)
        column_mask = _generate_square_wave(box.shape[1], rng)
        box[np.outer(row_mask, column_mask)] *= rng.choice([0.4, 1.6])


def _generate_square_wave(length: int, rng: np.random.Generator) -> np.ndarray:
    """Return a (length,) mask that is true in the second half of each period, which is 14 to 39 px long."""
    period = rng.integers(14, 40)
    return np.arange(length) % period > period / 2


def _apply_texture(rgb: np.ndarray, rng: np.random.Generator) -> None:
    """Multiply an (H, W, 3) image in place by log-normal noise at three scales."""
    for grid_size, amplitude in ((6, 0.25), (40, 0.08), (200, 0.06)):
        noise = rng.standard_normal((grid_size, grid_size), np.float32)
        gain = np.exp(amplitude * resize_plane(noise, rgb.shape[:2]))
        rgb *= gain[..., None]


def _draw_lamp(rgb: np.ndarray, rng: np.random.Generator) -> None:
    """Draw a small, warm white ellipse, at 5 to 8 times the white level, on an (H, W, 3) image."""
    height, width = rgb.shape[:2]
    center_x = int(rng.uniform(0.15, 0.85) * width)
    center_y = int(rng.uniform(0.1, 0.55) * height)
    radius_x = int(rng.integers(5, 12))
    radius_y = int(rng.integers(5, 9))
    intensity = rng.uniform(5, 8)
    color = (intensity, 0.9 * intensity, 0.8 * intensity)
    cv2.ellipse(rgb, (center_x, center_y), (radius_x, radius_y), 0, 0, 360, color, cv2.FILLED)


def _choose_light_source(time_of_day: str, lamp_count: int) -> str:
    """Return the value of the `light_source` label. By day, the first lamp represents the sun."""
    if lamp_count == 0:
        return "none"
    if time_of_day != "day":
        return "artificial"
    return "natural" if lamp_count == 1 else "both"
