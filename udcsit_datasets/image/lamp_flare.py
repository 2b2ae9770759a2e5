"""Rendering of one synthetic lamp, and of its flare through a calibrated display, onto a patch."""

import math
from collections.abc import Collection
from typing import NamedTuple

import cv2
import numpy as np

from ..format.encoding import inverse_reinhard, reinhard
from ..labels import FLARES
from .bayer import convert_planes_to_rgb, convert_rgb_to_planes
from .display import MAX_DEVIATION, DisplayModel, add_sensor_noise
from .filters import SATURATION_THRESHOLD, apply_soft_threshold
from .lamps import MAX_THUMBNAIL_LENGTH
from .psf import convert_to_directions, split_psf

# Lengths are fractions of the frame's longer side.
_LAMP_SHAPES = (
    (0.005, 0.005, 0),
    (0.008, 0.006, 0),
    (0.012, 0.009, 90),
    (0.018, 0.012, 0),
    (0.025, 0.018, 90),
    (0.04, 0.005, 10),
    (0.04, 0.006, 75),
    (0.06, 0.008, 125),
)
"""The two semi-axes and the angle in degrees of each elliptical lamp, from bulbs to tubes."""
_OUTSIDE_MARGIN = 0.15
"""How far outside a patch a lamp may be, as a fraction of the patch's size. 59% of the lamps are inside it."""
_REFERENCE_LAMP_AREA = 0.012 * 0.012
"""The product of the semi-axes of a lamp that has the display's typical energy. Larger lamps are dimmer."""
_MAP_THRESHOLDS = {"flare": 0.1, "glare": 0.05, "shimmer": 0.02, "streak": 0.02}
"""The added light at which a map is half covered."""


class _Lamp(NamedTuple):
    """A lamp of energy 1. Its images are centered, and have the channels last."""

    semi_axes: tuple[float, float]
    angle: float
    flare: np.ndarray
    """The RGB light of the selected flare types."""
    flare_by_type: np.ndarray
    """The green light of each of `FLARES`, which is 0 unless the type is selected."""


class FlareRenderer:
    """The flare of a few lamp shapes, which is convolved once and then resampled for each patch.

    Args:
        display: The display.
        types: The members of `FLARES` to render.
        frame_length: The longer side of the frames that the patches are from, in px.
        energy: A factor on the lamps' energy.
    """

    def __init__(self, display: DisplayModel, types: Collection[str], frame_length: int, energy: float) -> None:
        self._display = display
        self._frame_length = frame_length
        self._energy = energy * display.typical_lamp_energy
        self._image_length = min(frame_length, MAX_THUMBNAIL_LENGTH)
        parts = split_psf(display.render_psf(self._image_length))
        selected_parts = np.stack([parts[name] * (name in types) for name in FLARES])
        kernels = [cv2.merge(list(planes)) for planes in (selected_parts.sum(axis=0), selected_parts[:, 1])]
        self._lamps = []
        for major_axis, minor_axis, degrees in _LAMP_SHAPES:
            semi_axes = (major_axis, minor_axis)
            angle = math.radians(degrees)
            radius = math.ceil(major_axis * (self._image_length + 0.5 / minor_axis))  # It includes the soft edge.
            y, x = (np.indices((2 * radius + 1,) * 2, np.float32) - radius) / self._image_length
            body = _draw_ellipse(x, y, semi_axes, angle, 1 / self._image_length)
            # An ellipse is symmetric about its center, so this correlation equals the convolution.
            images = [cv2.filter2D(kernel, -1, body, borderType=cv2.BORDER_CONSTANT).clip(0) for kernel in kernels]
            self._lamps.append(_Lamp(semi_axes, angle, *images))

    def add_lamp(self, lq: np.ndarray, gt: np.ndarray | None, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Add a random lamp to (C, H, W) frames in 0..1, in place. Return the (H, W) maps of what was added."""
        display = self._display
        plane_count, height, width = lq.shape
        lamp = self._lamps[rng.integers(len(self._lamps))]
        x, y = self._sample_offsets(height, width, rng)
        body = _draw_ellipse(x, y, lamp.semi_axes, lamp.angle, 1 / self._frame_length)
        center = lamp.flare.shape[0] // 2
        columns = x * self._image_length + center
        rows = y * self._image_length + center

        lq_light = self._to_light(lq)
        lq_rgb = convert_planes_to_rgb(lq_light)
        mean_color = lq_rgb.mean(axis=(1, 2)) + 1e-3
        color = display.predict_lamp_color(np.log(mean_color / mean_color[1])).astype(np.float32)
        intensity = self._sample_energy(lamp, rng) * math.exp(display.exposure_mean[1])
        flare_rgb = cv2.remap(lamp.flare, columns, rows, cv2.INTER_LINEAR).transpose(2, 0, 1)
        flare = convert_rgb_to_planes(flare_rgb, plane_count)
        flare *= convert_rgb_to_planes(intensity * color, plane_count)[:, None, None]
        clip_levels = convert_rgb_to_planes(display.get_clip_levels(lq_rgb), plane_count)[:, None, None]
        lq_light += add_sensor_noise(flare, display.shot_noise, 0, rng) if display.shot_noise else flare
        lq[:] = self._to_values(np.minimum(lq_light + body * clip_levels, clip_levels).clip(0))
        if gt is not None:
            gt_light = self._to_light(gt)
            gt[:] = self._to_values(np.maximum(gt_light, gt_light + body * (clip_levels - gt_light)))

        gray_factor = intensity * float(convert_rgb_to_planes(color, plane_count).mean())
        light_by_type = cv2.remap(lamp.flare_by_type, columns, rows, cv2.INTER_LINEAR) * gray_factor
        added_light = {"flare": flare.mean(axis=0), **dict(zip(FLARES, light_by_type.transpose(2, 0, 1), strict=True))}
        is_outside_lamp = 1 - body
        maps = {
            f"{name}_map": apply_soft_threshold(light, _MAP_THRESHOLDS[name]) * is_outside_lamp
            for name, light in added_light.items()
        }
        is_saturated = (lq.max(axis=0) >= SATURATION_THRESHOLD) & (maps["flare_map"] + body > 0)
        return maps | {"saturated_map": is_saturated.astype(np.float32)}

    def _sample_offsets(self, height: int, width: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Position a lamp and a patch in the frame at random. Return each pixel's direction relative to the lamp's."""
        patch_size = np.array([width, height]) / self._frame_length
        frame_size = self._display.frame_shape[::-1] / self._display.frame_length
        left, top = rng.uniform(-0.5, 0.5, 2) * (frame_size - patch_size).clip(0) - patch_size / 2
        lamp_offset = rng.uniform(-_OUTSIDE_MARGIN, 1 + _OUTSIDE_MARGIN, 2) * patch_size
        lamp_position = (lamp_offset + np.array([left, top])).astype(np.float32)
        x = np.arange(width, dtype=np.float32) / self._frame_length + float(left)
        y = np.arange(height, dtype=np.float32) / self._frame_length + float(top)
        pixel_x, pixel_y = convert_to_directions(x[None], y[:, None], self._display.curvature)
        lamp_x, lamp_y = convert_to_directions(lamp_position[:1], lamp_position[1:], self._display.curvature)
        return pixel_x - lamp_x, pixel_y - lamp_y

    def _sample_energy(self, lamp: _Lamp, rng: np.random.Generator) -> float:
        spread = math.sqrt(self._display.lamp_spread**2 + self._display.exposure_covariance[3, 3])
        deviation = np.clip(rng.standard_normal(), -MAX_DEVIATION, MAX_DEVIATION)
        size_factor = math.sqrt(_REFERENCE_LAMP_AREA / math.prod(lamp.semi_axes))
        return self._energy * size_factor * math.exp(spread * deviation)

    def _to_light(self, values: np.ndarray) -> np.ndarray:
        """Convert a loader's values to a new array of linear light."""
        if self._display.is_tone_mapped:
            return inverse_reinhard(values.clip(0, 1 - 1e-6))
        return values.clip(0) ** self._display.gamma

    def _to_values(self, light: np.ndarray) -> np.ndarray:
        return reinhard(light) if self._display.is_tone_mapped else light ** (1 / self._display.gamma)


def _draw_ellipse(
    x: np.ndarray, y: np.ndarray, semi_axes: tuple[float, float], angle: float, pixel_size: float
) -> np.ndarray:
    """Return the coverage of each pixel at the offsets `x` and `y` by an ellipse, with an edge one pixel wide."""
    major_axis, minor_axis = semi_axes
    along = (x * math.cos(angle) + y * math.sin(angle)) / major_axis
    across = (y * math.cos(angle) - x * math.sin(angle)) / minor_axis
    return ((1 - np.sqrt(along * along + across * across)) * (minor_axis / pixel_size) + 0.5).clip(0, 1)
