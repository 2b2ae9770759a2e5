"""Two models of a display's flare: a point spread function (PSF) from Fourier optics, and procedural layers.

The layers draw glare, shimmer and streaks separately around a scene's lamps. Their shapes are this project's own.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft

from udcsit_datasets.image.filters import apply_gaussian_blur, resize_plane
from udcsit_datasets.labels import FLARES

_SAMPLES_PER_PIXEL = 192
"""The number of samples across one display pixel."""
_PIXELS_ACROSS_LENS = 8
_WAVELENGTH_BANDS = ((575, 660), (495, 580), (420, 500))
"""The passbands of the red, green and blue filters, in nm."""
_WAVELENGTHS_PER_BAND = 7
_REFERENCE_WAVELENGTH = 540
"""Green light, in nm."""
_FIRST_ORDER_OFFSET = 0.006
"""The position of green light's first diffraction order, as a fraction of the frame's longer side."""
_TAPER_FRACTION = 0.3
"""The PSF fades out over this outer fraction of its radius."""
_WIDENING_RADIUS = 0.08
"""Streaks widen beyond this fraction of the PSF's radius."""
_WIDENING_ANGLES = (0.9, 0.6, 0.4, 0.2, 0.1)
"""Averaging the rotations by each of these angles, in both directions, gives a blur of σ = 1.2°."""

_DIAGONAL_STREAK_STRENGTH = 0.5
_MAX_STREAK_TILT = 0.06
"""The largest angle between a streak and an axis of the frame, in radians."""
_MAX_LAMPS = 3
# The size range of a lamp, as fractions of the frame's longer side.
_MIN_LAMP_SIZE = 0.008
_MAX_LAMP_SIZE = 0.15


def make_default_pattern() -> np.ndarray:
    """Return the (192, 192) binary transmittance of a synthetic display pixel, which models no real panel.

    Irregular circuitry diffracts light into a halo, and straight wires diffract it into streaks.
    """
    noise = np.random.default_rng(0).standard_normal((_SAMPLES_PER_PIXEL, _SAMPLES_PER_PIXEL), np.float32)
    smooth_noise = apply_gaussian_blur(noise, 5.0)
    pattern = (smooth_noise > np.quantile(smooth_noise, 0.52)).astype(np.float32)
    for wire_start, wire_width in ((0, 8), (57, 2), (101, 3), (163, 2)):
        wire = slice(wire_start, wire_start + wire_width)
        pattern[wire, :] = 0
        pattern[:, wire] = 0
    return pattern


def compute_psf(pattern: np.ndarray, frame_length: int) -> np.ndarray:
    """Compute the PSF of a lens behind a grid of display pixels.

    The intensity in the focal plane is the squared magnitude of the pupil's Fourier transform, at a scale proportional
    to the wavelength. Each channel averages several wavelengths, which spreads the high orders into streaks.

    Args:
        pattern: The (H, W) transmittance of one display pixel.
        frame_length: The longer side of the frames that the PSF is for, in px.

    Returns:
        A centered (3, n, n) RGB array, where n is `frame_length` rounded up to an odd number. Each channel sums to 1.
    """
    pixel_amplitude = resize_plane(np.sqrt(pattern), (_SAMPLES_PER_PIXEL, _SAMPLES_PER_PIXEL))
    panel = np.tile(pixel_amplitude, (_PIXELS_ACROSS_LENS, _PIXELS_ACROSS_LENS))
    panel_size = len(panel)
    is_inside_lens = _compute_center_distances(panel_size) < panel_size / 2
    far_field = fft.fftshift(fft.fft2(panel * is_inside_lens))
    # Without the first row and column, the size is odd and the zero order is at the center.
    intensity = np.square(np.abs(far_field))[1:, 1:].astype(np.float32)

    psf_radius = frame_length // 2
    psf = np.zeros((3, 2 * psf_radius + 1, 2 * psf_radius + 1), np.float32)
    make_taper = lru_cache(maxsize=1)(_make_edge_taper)  # Most wavelengths are cropped to `psf_radius`.
    for channel, band in zip(psf, _WAVELENGTH_BANDS, strict=True):
        for wavelength in np.linspace(*band, _WAVELENGTHS_PER_BAND):
            reference_radius = _SAMPLES_PER_PIXEL / 2 * _FIRST_ORDER_OFFSET * frame_length
            radius = math.ceil(reference_radius * wavelength / _REFERENCE_WAVELENGTH)
            interpolation = cv2.INTER_AREA if 2 * radius < panel_size else cv2.INTER_LINEAR
            scaled = cv2.resize(intensity, (2 * radius + 1, 2 * radius + 1), interpolation=interpolation)
            crop_radius = min(psf_radius, radius)
            source = slice(radius - crop_radius, radius + crop_radius + 1)
            destination = slice(psf_radius - crop_radius, psf_radius + crop_radius + 1)
            cropped = scaled[source, source]
            cropped *= make_taper(crop_radius)
            cropped /= cropped.sum()
            channel[destination, destination] += cropped
    return np.stack([_widen_streaks(channel / _WAVELENGTHS_PER_BAND) for channel in psf])


def _widen_streaks(psf: np.ndarray) -> np.ndarray:
    """Blur the outer part of an (n, n) PSF along circles, as the imperfections of a panel and a lens do.

    A streak that is one pixel wide would copy the edge of a large light source across the frame, as a seam.
    """
    radius = len(psf) // 2
    outer_part = psf * (_compute_center_distances(len(psf)) / (_WIDENING_RADIUS * radius + 1) - 1).clip(0, 1)
    blurred = outer_part
    for degrees in _WIDENING_ANGLES:
        rotations = [cv2.getRotationMatrix2D((radius, radius), angle, 1) for angle in (-degrees, degrees)]
        first, second = (cv2.warpAffine(blurred, rotation, psf.shape) for rotation in rotations)
        blurred = cv2.addWeighted(first, 0.5, second, 0.5, 0, dst=first)
    widened = psf - outer_part + blurred
    return widened * (psf.sum() / widened.sum())


def _make_edge_taper(radius: int) -> np.ndarray:
    """Return a square window that falls smoothly to 0, so that a streak does not end abruptly."""
    distances = _compute_center_distances(2 * radius + 1)[radius:, radius:]
    ramp = ((1 - distances / (radius + 1)) / _TAPER_FRACTION).clip(0, 1)
    return np.pad(np.square(np.sin(np.pi / 2 * ramp)), (radius, 0), "reflect")


def _compute_center_distances(size: int) -> np.ndarray:
    """Return each pixel's float32 distance from the center of a `size`×`size` image."""
    squared_offsets = np.square(np.arange(size, dtype=np.float32) - (size - 1) / 2)
    squared_distances = squared_offsets[:, None] + squared_offsets
    return np.sqrt(squared_distances, out=squared_distances)


class _LampCoordinates(NamedTuple):
    """The position of every pixel relative to one lamp, in fractions of the frame's longer side."""

    y: np.ndarray
    """(H, 1): the offset from the lamp's centroid."""
    x: np.ndarray
    """(1, W): the offset from the lamp's centroid."""
    edge_distance: np.ndarray
    """(H, W): the distance from the lamp's edge."""


def draw_flare_layers(is_saturated: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Draw the (H, W) light that each of `FLARES` adds around the lamps in an (H, W) mask. The white level is 1."""
    height, width = is_saturated.shape
    length = max(height, width)
    label_count, labels, stats, centroids = cv2.connectedComponentsWithStats(is_saturated.astype(np.uint8))
    # A lamp is a compact saturated region. Smaller regions are specular highlights, and larger ones are windows.
    box_sizes = stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]]
    lamp_labels = [
        label
        for label in range(1, label_count)
        if box_sizes[label].min() >= _MIN_LAMP_SIZE * length and box_sizes[label].max() <= _MAX_LAMP_SIZE * length
    ]
    lamp_labels.sort(key=lambda label: -stats[label, cv2.CC_STAT_AREA])

    layers = {name: np.zeros((height, width), np.float32) for name in FLARES}
    draw_functions = (_draw_glare, _draw_shimmer, _draw_streaks)
    shape_seed = int(rng.integers(2**32))  # one display gives the same flare shapes to all lamps in a frame
    for label in lamp_labels[:_MAX_LAMPS]:
        center_x, center_y = centroids[label].astype(np.float32)
        y = (np.arange(height, dtype=np.float32) - center_y) / length
        x = (np.arange(width, dtype=np.float32) - center_x) / length
        edge_distance = cv2.distanceTransform((labels != label).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
        lamp = _LampCoordinates(y[:, None], x[None], edge_distance / length)
        intensity = rng.uniform(0.6, 1.4)
        for index, (name, draw_layer) in enumerate(zip(FLARES, draw_functions, strict=True)):
            layers[name] += intensity * draw_layer(lamp, np.random.default_rng([shape_seed, index]))
    return layers


def _draw_glare(lamp: _LampCoordinates, rng: np.random.Generator) -> np.ndarray:
    """Draw an (H, W) halo with a Moffat profile."""
    radius = rng.uniform(0.035, 0.1)
    exponent = rng.uniform(1.5, 3)
    amplitude = rng.uniform(0.25, 0.8)
    return amplitude * (1 + np.square(lamp.edge_distance / radius)) ** -exponent


def _draw_shimmer(lamp: _LampCoordinates, rng: np.random.Generator) -> np.ndarray:
    """Draw 10 to 29 short radial rays, as an (H, W) layer."""
    ray_count = rng.integers(10, 30)
    ray_angles = rng.uniform(-np.pi, np.pi, (ray_count, 1))
    ray_amplitudes = rng.uniform(0.3, 1, ray_angles.shape)
    angular_width = rng.uniform(0.04, 0.08)
    amplitude = rng.uniform(0.2, 0.6)
    ray_length = rng.uniform(0.07, 0.11)

    table_angles = np.linspace(-np.pi, np.pi, 720, endpoint=False)
    ray_profiles = ray_amplitudes * np.exp((np.cos(table_angles - ray_angles) - 1) / angular_width**2)
    lookup_table = ray_profiles.max(axis=0).astype(np.float32)
    pixel_angles = np.arctan2(lamp.y, lamp.x)
    table_indices = ((pixel_angles + np.pi) / (2 * np.pi) * 719.99).astype(int)
    falloff = np.square((1 - lamp.edge_distance / ray_length).clip(0))
    return amplitude * lookup_table[table_indices] * falloff


def _draw_streaks(lamp: _LampCoordinates, rng: np.random.Generator) -> np.ndarray:
    """Draw long lines through the lamp, as an (H, W) layer: along one axis or both, and maybe a fainter diagonal."""
    base_angle = np.pi / 2 * rng.integers(2) + rng.uniform(-_MAX_STREAK_TILT, _MAX_STREAK_TILT)
    angle_offsets = np.array([0, np.pi / 2, rng.choice([-1, 1]) * np.pi / 4])
    streak_count = rng.integers(1, 4)
    layer = np.zeros_like(lamp.edge_distance)
    for angle, strength in zip(
        base_angle + angle_offsets[:streak_count], (1, 1, _DIAGONAL_STREAK_STRENGTH), strict=False
    ):
        curvature = rng.uniform(-0.1, 0.1)  # lens distortion bends a streak slightly
        decay_length = rng.uniform(0.12, 0.4)
        amplitude = strength * rng.uniform(0.06, 0.3)
        width = rng.uniform(0.003, 0.008)

        cos = np.float32(np.cos(angle))
        sin = np.float32(np.sin(angle))
        along = lamp.x * cos + lamp.y * sin
        across = lamp.y * cos - lamp.x * sin - curvature * along**2
        falloff = np.exp(-np.abs(along) / decay_length)
        cross_section = np.exp(-np.square(across / width))
        layer += amplitude * falloff * cross_section
    return layer
