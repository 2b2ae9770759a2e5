"""The model of a display in front of a camera: diffraction, scattering, attenuation and sensor noise.

Light is linear, and scaled so that the white level is 1. It may exceed 1.
"""

import threading
from dataclasses import dataclass, field
from functools import lru_cache
from typing import ClassVar

import numpy as np

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_minimum
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.image.bayer import convert_rgb_to_planes
from udcsit_datasets.image.display import DisplayModel, add_sensor_noise
from udcsit_datasets.image.filters import SATURATION_THRESHOLD, Convolver, apply_gaussian_blur, compute_local_mean
from udcsit_datasets.image.psf import make_position_grid
from udcsit_datasets.labels import FLARES

from .optics import compute_psf, draw_flare_layers, make_default_pattern

_BLUR_SIGMA_FRACTION = 0.0012
"""The display's blur when flare is drawn as layers, as a fraction of the frame's longer side."""
_MAX_BLURRED_LIGHT = 2.0
"""Light is clipped to this value before that blur, which limits the bloom around a lamp."""
_WINDOW_DIMMING = 1000
"""How much less energy a source gets for the square of its density in a ninth of the frame."""
_CONVOLVER_LOCK = threading.Lock()
"""Prevents several threads from computing the same convolver before it is cached."""


@dataclass(frozen=True)
class Kernel:
    """A PSF or a display pixel pattern. Kernels are compared by `name` and `content_hash`."""

    name: str
    content_hash: str
    values: np.ndarray = field(compare=False)
    """A (C, H, W) float array."""


@dataclass(frozen=True)
class Display:
    """The parameters of a simulated display. Their names are stored in a twin's manifest.

    The defaults are this project's own, fitted to previews of UDC-SIT.
    """

    model: str = "scatter"
    """The model "feng" only convolves with the PSF. "scatter" adds scattering, attenuation and sensor noise."""
    psf: Kernel | None = None
    """The point spread function. By default, it is computed from `pattern`."""
    pattern: Kernel | None = None
    """The transmittance of one display pixel. The default is a built-in pattern."""
    flares: tuple[str, ...] | None = None
    """The types in `FLARES` to draw as layers, instead of convolving with a PSF."""
    clarity: float = 0.95
    """The `a` in a·scene + (1 − a)·mean."""
    transmittance: float = 0.9
    """The fraction of the light that remains at the center, after the camera's gain has compensated."""
    shading: float = 0.35
    """The fraction of the center's gain that is lost in the corners."""
    shot_noise: float = 1e-4
    """The noise variance per unit of light."""
    read_noise: float = 1e-3
    """The standard deviation of the noise that is independent of the light."""
    lamp_energy: float = 360.0
    """The assumed intensity of a small saturated lamp, as a multiple of the white level."""

    def __post_init__(self) -> None:
        validate_choice("model", self.model, ("feng", "scatter"))
        validate_minimum(0, shot_noise=self.shot_noise, read_noise=self.read_noise, lamp_energy=self.lamp_energy)
        if not 0 <= self.clarity <= 1:
            raise UdcsitError(f"clarity={self.clarity} is not valid; it must be from 0 to 1")
        if not 0 < self.transmittance <= 1:
            raise UdcsitError(
                f"transmittance={self.transmittance} is not valid; it must be greater than 0 and at most 1"
            )
        if not 0 <= self.shading < 1:
            raise UdcsitError(f"shading={self.shading} is not valid; it must be at least 0 and less than 1")
        flare_sources = {"psf": self.psf, "pattern": self.pattern, "flares": self.flares}
        specified_names = [name for name, value in flare_sources.items() if value is not None]
        if len(specified_names) > 1:
            raise UdcsitError(f"pass at most one of psf, pattern and flares; got {' and '.join(specified_names)}")
        for name in self.flares or ():
            validate_choice("flares", name, FLARES)
        if self.psf:
            _validate_psf(self.psf)
        if self.pattern:
            _validate_pattern(self.pattern)

    def simulate_input(self, gt: np.ndarray, encoding: Encoding, rng: np.random.Generator) -> np.ndarray:
        """Simulate the (C, H, W) light of the input of a GT, whose lamps are clipped unless it is HDR."""
        light = self.restore_lamp_intensity(gt) if encoding.tone_map == "none" else gt
        return self.degrade_light(light, encoding, rng)

    def degrade_light(self, light: np.ndarray, encoding: Encoding, rng: np.random.Generator) -> np.ndarray:
        """Simulate the (C, H, W) light that the sensor measures, given the scene's (C, H, W) `light`."""
        degraded, _ = self.degrade_light_with_layers(light, encoding, rng)
        return degraded

    def degrade_light_with_layers(
        self, light: np.ndarray, encoding: Encoding, rng: np.random.Generator
    ) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Simulate the (C, H, W) measured light, and also return the (H, W) layer added for each of `flares`."""
        neutral_rgb = 1 / np.array(encoding.white_balance, np.float32)
        neutral = convert_rgb_to_planes(neutral_rgb, len(light))[:, None, None]
        if self.flares is None:
            layers = {}
            with _CONVOLVER_LOCK:
                convolver = _make_convolver(self.psf, self.pattern, light.shape)
            diffracted = np.abs(convolver(light))
        else:
            all_layers = draw_flare_layers(_detect_saturation(light), rng)
            layers = {name: all_layers[name] for name in self.flares}
            sigma = _BLUR_SIGMA_FRACTION * max(light.shape)
            blurred_light = np.stack([apply_gaussian_blur(plane, sigma) for plane in light.clip(0, _MAX_BLURRED_LIGHT)])
            diffracted = blurred_light + neutral * sum(layers.values())
        if self.model == "feng":
            return diffracted, layers

        mean_level = (light[:, ::4, ::4].clip(0, 1) / neutral).mean()
        haze = neutral * np.float32(mean_level)
        transmitted = self.transmittance * (self.clarity * diffracted + (1 - self.clarity) * haze)
        transmitted *= _make_shading(self.shading, *light.shape[1:])
        return add_sensor_noise(transmitted, self.shot_noise, self.read_noise, rng), layers

    def restore_lamp_intensity(self, light: np.ndarray) -> np.ndarray:
        """Return the (C, H, W) `light` with its saturated lamps amplified by up to `lamp_energy`.

        Saturation discards a lamp's true intensity, which determines its flare. Very small regions, such as specular
        highlights, and large ones, such as windows, are assumed to be dimmer than lamps.
        """
        saturation_mask = _detect_saturation(light).astype(np.float32)
        length = max(light.shape)
        # `| 1` makes the filter sizes odd.
        narrow_density = compute_local_mean(saturation_mask, (length // 64) | 1)
        wide_density = compute_local_mean(saturation_mask, (length // 8) | 1)
        window_density = compute_local_mean(saturation_mask, (length // 3) | 1)
        extra_gain = (
            self.lamp_energy
            * saturation_mask
            * narrow_density**3
            / (1 + 60 * wide_density + _WINDOW_DIMMING * window_density**2)
        )
        return light * (1 + extra_gain)


@dataclass(frozen=True)
class CalibratedDisplay:
    """A display from `udcsit calibrate`. Displays are compared by `name` and `content_hash`, as kernels are."""

    name: str
    content_hash: str
    display_model: DisplayModel = field(compare=False)
    model: ClassVar[str] = "calibrated"

    def simulate_input(self, gt: np.ndarray, encoding: Encoding, rng: np.random.Generator) -> np.ndarray:
        """Simulate the (C, H, W) light of the input of a GT, whose lamps are clipped unless it is HDR."""
        return self.display_model.simulate_input(gt, rng, is_clipped=encoding.tone_map == "none")


def _validate_psf(psf: Kernel) -> None:
    channel_sums = psf.values.sum(axis=(1, 2))
    if not all(0.05 < total < 20 for total in channel_sums):
        formatted_sums = ", ".join(f"{total:.3g}" for total in channel_sums)
        raise UdcsitError(
            f"{psf.name}: the channels of psf sum to {formatted_sums}; "
            "scale each to sum to about 1, because a PSF is applied without normalization"
        )


def _validate_pattern(pattern: Kernel) -> None:
    if not (pattern.values.min() >= 0 and pattern.values.any()):
        raise UdcsitError(
            f"{pattern.name}: the values of pattern are from {pattern.values.min():g} to {pattern.values.max():g}; "
            "pass the transmittance of one display pixel, with 0 where it is opaque and positive values elsewhere"
        )


def _detect_saturation(light: np.ndarray) -> np.ndarray:
    """Return an (H, W) mask of the pixels that are saturated in any plane of the (C, H, W) `light`."""
    return light.max(axis=0) >= SATURATION_THRESHOLD


@lru_cache(maxsize=2)
def _make_convolver(psf: Kernel | None, pattern: Kernel | None, shape: tuple[int, ...]) -> Convolver:
    """Return the convolver for frames of `shape` (C, H, W), from `psf`, `pattern` or the default pattern."""
    if psf:
        kernel = psf.values
    else:
        aperture = pattern.values.mean(axis=0) if pattern else make_default_pattern()
        kernel = compute_psf(aperture, max(shape))
    plane_count = shape[0]
    plane_kernels = convert_rgb_to_planes(kernel, plane_count) if len(kernel) == 3 else kernel[:plane_count]
    return Convolver(plane_kernels, shape[1:])


@lru_cache(maxsize=2)
def _make_shading(corner_loss: float, height: int, width: int) -> np.ndarray:
    """Return an (H, W) gain that falls from 1 at the center by `corner_loss` at the corners, as a cos⁴ law does."""
    x, y = make_position_grid(height, width)
    squared_distances = (x * x + y * y) * (4 * max(height, width) ** 2 / (height**2 + width**2))
    return (1 + ((1 - corner_loss) ** -0.5 - 1) * squared_distances) ** -2
