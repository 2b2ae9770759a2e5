"""The display model that `udcsit calibrate` fits, and the simulation of inputs with it.

Light is linear, and scaled so that the white level is 1. The model is

    input = gain · shading · (PSF ∗ (GT + the light that clipping removed from the GT)) + noise

The PSF is stored as a core at the frame's resolution, a coarser tail that bends across the frame, and a uniform veil.
"""

import math
import os
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from .bayer import convert_planes_to_rgb, convert_rgb_to_planes
from .display_file import read_display_file, write_display_file
from .lamps import compute_clipping_mask, find_lamps
from .optics import FrameOptics, rescale_core
from .psf import rescale_kernel, split_psf

MAX_DEVIATION = 2
"""Random gains and energies are within this many standard deviations of their mean."""

_create_optics = lru_cache(maxsize=2)(FrameOptics)


class Exposure(NamedTuple):
    """The logarithms of the quantities that vary between pairs, in the order of `DisplayModel.exposure_mean`."""

    red_gain: float
    green_gain: float
    blue_gain: float
    lamp_energy: float
    """A factor on the predicted energy of all lamps."""
    outside_light: float
    """A factor on `DisplayModel.outside_brightness`."""


def measure_brightness(light: np.ndarray, gt: np.ndarray) -> float:
    """Return the logarithm of the mean of (C, H, W) `light`, as a camera meters it, relative to that of `gt`."""
    white_level = max(1, gt.max())
    return math.log((light.clip(0, white_level).mean() + 1e-4) / (gt.mean() + 1e-4))


def add_sensor_noise(light: np.ndarray, shot_noise: float, read_noise: float, rng: np.random.Generator) -> np.ndarray:
    """Return `light` with Gaussian noise of the variance `shot_noise` · `light` + `read_noise`²."""
    sigma = np.sqrt(shot_noise * light + read_noise**2)
    return light + sigma * rng.standard_normal(light.shape, np.float32)


@dataclass(frozen=True, eq=False)
class DisplayModel:
    """A display, as `udcsit calibrate` has fitted it. Arrays have their colors in the order red, green, blue.

    Attributes:
        frame_shape: The (height, width) of the frames that it was fitted to. It is rescaled to frames of other sizes.
        core: The (3, n, n) center of the PSF, in frame pixels.
        tail: The (3, m, m) remainder of the PSF, in cells of `tail_step` frame pixels.
        tail_step: The side of a cell of `tail`, in frame pixels.
        veil: The (3,) fraction of the light that is scattered evenly over the frame. With `core` and `tail`, it sums
            to 1.
        curvature: How much streaks bend away from the frame's center: (longer side / focal length)².
        shading: The (3, h, w) gain relative to the frame's center, on a grid from corner to corner.
        outside_brightness: The light outside the frame, relative to that nearby inside it.
        clip_levels: The (3,) values at which the frames were clipped.
        lamp_coefficients: The weights of the features that predict the logarithm of a clipped pixel's lost energy.
        lamp_color: The (3,) logarithms of a lamp's color in a gray scene.
        lamp_color_exponent: The power of the scene's mean color that multiplies a lamp's color.
        lamp_spread: The standard deviation of the logarithm of the energy, between the lamps of one frame.
        typical_lamp_energy: The median lost energy of a bright lamp's pixel, as a multiple of white.
        exposure_mean: The (5,) mean over pairs of the logarithms of the three gains, of a factor on all lamps' energy,
            and of a factor on `outside_brightness`.
        exposure_covariance: Their (5, 5) covariance.
        auto_exposure: How much of the light that flare adds is offset by a lower gain: 0 for none, and 1 for all.
        mean_brightness: The mean logarithm of the inputs' brightness before their gain, relative to their GT's. At this
            value, auto exposure leaves the gain unchanged.
        shot_noise: The noise variance per unit of light. It is 0 if the inputs showed no noise.
        read_noise: The standard deviation of the noise at zero light. It is 0 if the inputs showed no noise.
        gamma: The power that converts the frames' values in 0..1 to linear light. It is 1 for raw frames.
        is_tone_mapped: Whether the frames were HDR, whose values in 0..1 are tone-mapped instead.

    Example:
        >>> DisplayModel.from_file("display.npz").psf.shape[0]
        3
    """

    frame_shape: np.ndarray
    core: np.ndarray
    tail: np.ndarray
    tail_step: float
    veil: np.ndarray
    curvature: float
    shading: np.ndarray
    outside_brightness: float
    clip_levels: np.ndarray
    lamp_coefficients: np.ndarray
    lamp_color: np.ndarray
    lamp_color_exponent: float
    lamp_spread: float
    typical_lamp_energy: float
    exposure_mean: np.ndarray
    exposure_covariance: np.ndarray
    auto_exposure: float
    mean_brightness: float
    shot_noise: float
    read_noise: float
    gamma: float = 1.0
    is_tone_mapped: bool = False

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> "DisplayModel":
        """Read a file that `udcsit calibrate` wrote. Nothing is unpickled.

        Args:
            path: The `.npz` file.

        Returns:
            The display.

        Raises:
            UdcsitError: If the file is missing or corrupt, is not a display, or is from a later release.
        """
        return cls(**read_display_file(path, {field.name: field.type for field in fields(cls)}))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the display atomically.

        Args:
            path: The `.npz` file, which has one array for each attribute.
        """
        write_display_file(path, {field.name: getattr(self, field.name) for field in fields(self)})

    @property
    def frame_length(self) -> int:
        """The longer side of the frames that the display was fitted to, in px."""
        return int(self.frame_shape.max())

    @cached_property
    def psf(self) -> np.ndarray:
        """The centered (3, n, n) PSF at the frame's center, in frame pixels, without the veil."""
        return self.render_psf(self.frame_length)

    @cached_property
    def psf_parts(self) -> dict[str, np.ndarray]:
        """The "glare", "shimmer" and "streak" parts of `psf`, which sum to it. Glare includes the central peak."""
        return split_psf(self.psf)

    def render_psf(self, frame_length: int) -> np.ndarray:
        """Compute `psf` for frames of another size.

        Args:
            frame_length: The frames' longer side, in px.

        Returns:
            A centered (3, n, n) array.
        """
        scale = frame_length / self.frame_length
        kernels = (rescale_core(self.core, scale), rescale_kernel(self.tail, self.tail_step * scale))
        radius = max(kernel.shape[-1] // 2 for kernel in kernels)
        core, tail = (np.pad(kernel, [(0, 0), *[(radius - kernel.shape[-1] // 2,) * 2] * 2]) for kernel in kernels)
        return core + tail

    def render_shading(self, height: int, width: int) -> np.ndarray:
        """Interpolate `shading` to a frame's pixels.

        Args:
            height: The frame's height.
            width: The frame's width.

        Returns:
            A (3, height, width) array.
        """
        _, row_count, column_count = self.shading.shape
        return _make_linear_weights(height, row_count) @ self.shading @ _make_linear_weights(width, column_count).T

    def simulate_input(
        self, gt: np.ndarray, rng: np.random.Generator | None = None, *, is_clipped: bool = True
    ) -> np.ndarray:
        """Simulate the input of a GT frame of any size.

        Args:
            gt: (C, H, W) linear light, where white is 1. C is 1, 3 for RGB, or 4 for Bayer planes.
            rng: The generator of the gain, the lamps' energies and the noise. Without it, the result is the most
                likely input, and has no noise.
            is_clipped: Whether `gt` is clipped at white, as the input then is too. Pass False for an HDR scene.

        Returns:
            (C, H, W) float32 linear light.
        """
        gt = np.asarray(gt, np.float32)
        plane_count = len(gt)
        exposure = self._sample_exposure(rng)
        rgb = convert_planes_to_rgb(gt)
        clip_levels = self.get_clip_levels(rgb)
        scene = gt
        if is_clipped:
            lost_light = self._predict_lost_light(rgb, clip_levels, exposure, rng)
            scene = gt + convert_rgb_to_planes(lost_light, plane_count)

        optics = _create_optics(self, gt.shape)
        outside_light = optics.outside_light.estimate(gt)
        outside_light *= self.outside_brightness * math.exp(exposure.outside_light)
        light = optics.apply(scene, outside_light)
        log_gains = np.array(exposure[:3], np.float32)
        log_gains += self.auto_exposure * (self.mean_brightness - measure_brightness(light, gt))
        light *= convert_rgb_to_planes(np.exp(log_gains), plane_count)[:, None, None]
        if rng is not None and (self.shot_noise or self.read_noise):
            light = add_sensor_noise(light, self.shot_noise, self.read_noise, rng)
        if is_clipped:
            np.minimum(light, convert_rgb_to_planes(clip_levels, plane_count)[:, None, None], out=light)
        return light

    def get_clip_levels(self, rgb: np.ndarray) -> np.ndarray:
        """Return the levels at which a frame is clipped.

        Args:
            rgb: (3, H, W) linear light.

        Returns:
            `clip_levels`, or the white level for each color if `rgb` exceeds those, as another camera's frame may.
        """
        exceeds_levels = (rgb.max(axis=(1, 2)) > self.clip_levels * 1.001).any()
        return np.ones(3, np.float32) if exceeds_levels else self.clip_levels

    def predict_lamp_color(self, log_scene_color: np.ndarray) -> np.ndarray:
        """Return the color of a scene's lamps.

        Args:
            log_scene_color: The (3,) logarithms of the scene's mean color, relative to its green.

        Returns:
            A (3,) factor on the lamps' energy.
        """
        return np.exp(self.lamp_color + self.lamp_color_exponent * log_scene_color)

    def _sample_exposure(self, rng: np.random.Generator | None) -> Exposure:
        if rng is None:
            return Exposure(*self.exposure_mean.tolist())._replace(lamp_energy=0, outside_light=0)
        deviations = rng.multivariate_normal(np.zeros(len(Exposure._fields)), self.exposure_covariance, tol=1e-4)
        limits = MAX_DEVIATION * np.sqrt(np.diag(self.exposure_covariance))
        return Exposure(*(self.exposure_mean + deviations.clip(-limits, limits)).tolist())

    def _predict_lost_light(
        self, rgb: np.ndarray, clip_levels: np.ndarray, exposure: Exposure, rng: np.random.Generator | None
    ) -> np.ndarray:
        color_masks = compute_clipping_mask(rgb, clip_levels)
        lamps = find_lamps(rgb, clip_levels, color_masks)
        energies = np.exp(lamps.features @ self.lamp_coefficients + exposure.lamp_energy)
        if rng is not None and lamps.lamp_count:
            # The lamps light the scene, so their total varies much less than each lamp's part of it.
            deviations = rng.standard_normal(lamps.lamp_count).clip(-MAX_DEVIATION, MAX_DEVIATION)
            factors = np.exp(self.lamp_spread * deviations)[lamps.lamp_indices]
            energies *= factors / np.average(factors, weights=energies * lamps.clipped_fractions)
        energies = np.outer(self.predict_lamp_color(lamps.log_scene_color), energies)
        return lamps.compute_lost_light(energies, color_masks.mean(axis=0))


def _make_linear_weights(pixel_count: int, knot_count: int) -> np.ndarray:
    """Return the (pixel_count, knot_count) matrix that interpolates linearly from the first pixel to the last."""
    positions = np.linspace(0, knot_count - 1, pixel_count)
    return (1 - np.abs(positions[:, None] - np.arange(knot_count))).clip(0).astype(np.float32)
