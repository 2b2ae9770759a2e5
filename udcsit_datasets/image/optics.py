"""The application of a display's PSF and shading to frames of one size."""

import math
from typing import TYPE_CHECKING

import cv2
import numpy as np

from .bayer import convert_rgb_to_planes
from .filters import Convolver, resize_plane
from .psf import convert_to_directions, convert_to_positions, make_position_grid, resample_at_positions, rescale_kernel

if TYPE_CHECKING:
    from .display import DisplayModel


class OutsideLight:
    """The mean light outside a frame, as a (C, n, n) `tail` weights it for each of its cells in the frame's `shape`.

    The scene is assumed to be mirrored at the frame's border.
    """

    def __init__(self, tail: np.ndarray, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._margin = tail.shape[-1] // 2
        self._convolve_tail = Convolver(tail, tuple(length + 2 * self._margin for length in shape))
        self._weights = self._sum_surround(np.ones((len(tail), *shape), np.float32)).clip(1e-6)

    def estimate(self, gt: np.ndarray) -> np.ndarray:
        """Return the light around a (C, H, W) `gt`, in cells of the tail."""
        coarse_gt = np.stack([resize_plane(plane, self._shape) for plane in gt])
        return self._sum_surround(coarse_gt).clip(0) / self._weights

    def _sum_surround(self, coarse_scene: np.ndarray) -> np.ndarray:
        margin = self._margin
        surround = np.pad(coarse_scene, [(0, 0), (margin, margin), (margin, margin)], "symmetric")
        frame = np.s_[:, margin : margin + self._shape[0], margin : margin + self._shape[1]]
        surround[frame] = 0
        return self._convolve_tail(surround)[frame]


def rescale_core(core: np.ndarray, scale: float) -> np.ndarray:
    """Rescale a (3, n, n) `core`. Its central pixel is light that is not displaced, so that remains one pixel."""
    radius = core.shape[-1] // 2
    neighbors = core[:, radius - 1 : radius + 2, radius - 1 : radius + 2].reshape(3, -1)
    peak = core[:, radius, radius] - np.median(neighbors, axis=1)
    pedestal = core.copy()
    pedestal[:, radius, radius] -= peak
    rescaled = rescale_kernel(pedestal, scale)
    rescaled[:, rescaled.shape[-1] // 2, rescaled.shape[-1] // 2] += peak
    return rescaled


class FrameOptics:
    """A display's PSF and shading, prepared for frames of one (C, H, W) `shape`."""

    def __init__(self, display: "DisplayModel", shape: tuple[int, ...]) -> None:
        plane_count, height, width = shape
        scale = max(height, width) / display.frame_length
        core = convert_rgb_to_planes(rescale_core(display.core, scale), plane_count)
        self._margin = core.shape[-1] // 2
        self._convolve_core = Convolver(core, (height + 2 * self._margin, width + 2 * self._margin))

        cell_size = max(1, display.tail_step * scale)
        tail = rescale_kernel(display.tail, display.tail_step * scale / cell_size)
        tail = convert_rgb_to_planes(tail, plane_count)
        self._tail_shape = tuple(math.ceil(length / cell_size) for length in (height, width))
        self._convolve_tail = Convolver(tail, self._tail_shape)
        self.outside_light = OutsideLight(tail, self._tail_shape)
        grid = make_position_grid(*self._tail_shape)
        self._positions = convert_to_positions(*grid, display.curvature)
        self._directions = convert_to_directions(*grid, display.curvature)
        inside_fractions = self._apply_tail(np.ones((plane_count, *self._tail_shape), np.float32))
        self._outside_fractions = tail.sum(axis=(1, 2), keepdims=True) - inside_fractions
        self._veil = convert_rgb_to_planes(display.veil, plane_count)[:, None, None]
        self._shading = convert_rgb_to_planes(display.render_shading(height, width), plane_count)

    def apply(self, scene: np.ndarray, outside_light: np.ndarray) -> np.ndarray:
        """Return the light on the sensor, for a (C, H, W) `scene` and `outside_light` in cells of the tail."""
        _, height, width = scene.shape
        margin = self._margin
        padded_scene = np.pad(scene, [(0, 0), (margin, margin), (margin, margin)], "reflect")
        light = self._convolve_core(padded_scene)[:, margin : margin + height, margin : margin + width]

        coarse_scene = np.stack([resize_plane(plane, self._tail_shape) for plane in scene])
        flare = self._apply_tail(coarse_scene) + self._outside_fractions * outside_light
        flare += self._veil * coarse_scene.mean(axis=(1, 2), keepdims=True)
        light += np.stack([cv2.resize(plane, (width, height)) for plane in flare])
        return light.clip(0) * self._shading

    def _apply_tail(self, coarse_scene: np.ndarray) -> np.ndarray:
        warped_scene = resample_at_positions(coarse_scene, *self._positions, cv2.BORDER_CONSTANT)
        return resample_at_positions(self._convolve_tail(warped_scene), *self._directions, cv2.BORDER_REPLICATE)
