"""Batched phase correlation of tiles, and the position, precision and reliability of each tile's peak.

A correlation surface is an (H, W) array, indexed by the offset (dy, dx) from the GT tile to the input tile, modulo its
shape. It is normalized so that unrelated tiles give a standard deviation of 1, which is therefore the unit of peak
heights and curvatures. N is the number of tiles.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

import numpy as np
from scipy import fft

_LOW_PASS_SIGMA = 0.16
"""In cycles per px. Above this frequency, the display's blur leaves mostly noise."""
_HIGH_PASS_SIGMA = 0.03
"""In cycles per px. Below this frequency, the input is mostly flare."""
_NOISE_FLOOR_FACTOR = 10.0
_TILES_PER_CHUNK = 12
"""Tiles are transformed in chunks that fit in the CPU cache."""
_MAX_TAPER_LENGTH = 32

_CHANCE_PEAK_HEIGHT = 4.2
_RELIABLE_PEAK_HEIGHT = 6.0
_CHANCE_CURVATURE = 0.8
_CURVATURE_CROSSTALK = 0.1
"""The fraction of the curvature across a slanted ridge that is measured along it."""
_GRADIENT_NOISE = 0.8
_SECONDARY_PEAK_RATIO = 0.7
"""A secondary peak above this fraction of the primary peak's height indicates a periodic pattern."""
_PEAK_RADIUS = 2.5


def compute_sqrt(values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Compute the float32 square roots of the magnitudes of uint16 or float32 `values`.

    This range compression stabilizes the variance of shot noise, and keeps light sources from dominating the scene.
    """
    magnitudes = values if values.dtype.kind == "u" else np.abs(values, out=out)
    return np.sqrt(magnitudes, out=out, dtype=np.float32)


def correlate_tiles(gt: np.ndarray, lq: np.ndarray) -> np.ndarray:
    """Compute the (N, H, W) correlation surfaces of two (2, N, H, W) arrays of tiles.

    Axis 0 is the view. Each view of the GT is correlated with the other view of the input, and the two are summed.
    """
    chunks = [slice(start, start + _TILES_PER_CHUNK) for start in range(0, gt.shape[1], _TILES_PER_CHUNK)]
    return np.concatenate([_correlate_chunk(gt[:, chunk], lq[:, chunk]) for chunk in chunks])


def _correlate_chunk(gt: np.ndarray, lq: np.ndarray) -> np.ndarray:
    height, width = gt.shape[-2:]
    window, band_pass = _make_filters(height, width)
    view_products = _compute_spectra(gt, window)
    np.conjugate(view_products, out=view_products)
    view_products *= _compute_spectra(lq, window)[::-1]
    cross_spectrum = view_products[0]
    cross_spectrum += view_products[1]
    magnitude = np.abs(cross_spectrum)
    # Frequencies well above the noise floor are whitened, as in plain phase correlation. The others are attenuated.
    high_frequencies = magnitude[:, height // 4 : height - height // 4, width // 4 :]
    noise = high_frequencies.mean(axis=(1, 2), keepdims=True)
    gain = band_pass / (magnitude + (_NOISE_FLOOR_FACTOR * noise + 1e-6))
    magnitude *= gain
    energy = np.einsum("tyx,tyx->t", magnitude, magnitude)[:, None, None]
    gain *= height * width / np.sqrt(2 * energy + 1e-3)
    cross_spectrum *= gain
    return fft.irfft2(cross_spectrum, (cross_spectrum.shape[-2], width))


def _compute_spectra(tiles: np.ndarray, window: np.ndarray) -> np.ndarray:
    """Compute the real FFT of (..., H, W) tiles, after subtracting their means and applying the (H, W) `window`."""
    centered = tiles - tiles[..., ::4, :].mean(axis=(-2, -1), keepdims=True)
    centered *= window
    return fft.rfft2(centered)


@lru_cache(maxsize=16)
def _make_filters(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H, W) spatial window and the (H, W // 2 + 1) band-pass filter of a tile."""
    window = np.outer(_make_hann_window(height), _make_hann_window(width))
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width))
    low_pass = np.exp(-0.5 * (frequency / _LOW_PASS_SIGMA) ** 2)
    high_pass = 1 - np.exp(-0.5 * (frequency / _HIGH_PASS_SIGMA) ** 2)
    band_pass = low_pass * high_pass
    return window.astype(np.float32), band_pass.astype(np.float32)


def _make_hann_window(length: int) -> np.ndarray:
    """Return a Hann window whose tapers are limited to `_MAX_TAPER_LENGTH` px, so that a large tile keeps its edges."""
    indices = np.arange(length)
    edge_distance = np.minimum(indices, indices[::-1]) + 0.5
    taper_length = min(_MAX_TAPER_LENGTH, length / 2)
    ramp = np.minimum(1, edge_distance / taper_length)
    return np.sin(np.pi / 2 * ramp) ** 2


def sample_surfaces(surfaces: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the (..., N) values of (N, H, W) surfaces at (..., N, 2) integer offsets (dy, dx)."""
    tile_count, height, width = surfaces.shape
    return surfaces[np.arange(tile_count), offsets[..., 0] % height, offsets[..., 1] % width]


def locate_peaks(surfaces: np.ndarray, centers: np.ndarray, radius: int) -> np.ndarray:
    """Return the (N, 2) integer offsets (dy, dx) of the surfaces' maxima within ±`radius` px of (N, 2) `centers`."""
    tile_count, height, width = surfaces.shape
    steps = np.arange(-radius, radius + 1)
    rows = (centers[:, :1] + steps) % height
    columns = (centers[:, 1:] + steps) % width
    row_starts = (np.arange(tile_count)[:, None] * height + rows) * width
    values = surfaces.take(row_starts[:, :, None] + columns[:, None, :]).reshape(tile_count, -1)
    return centers + _make_offset_grid(radius)[values.argmax(axis=1)]


@lru_cache(maxsize=16)
def _make_offset_grid(radius: int) -> np.ndarray:
    """Return all integer offsets (dy, dx) within ±`radius`, as a (K, 2) array in row-major order."""
    side = 2 * radius + 1
    return np.indices((side, side)).reshape(2, -1).T - radius


class RefinedPeaks(NamedTuple):
    """The Gaussian fits to N correlation peaks."""

    offsets: np.ndarray
    """(N, 2): the subpixel (dy, dx)."""
    heights: np.ndarray
    """(N,): the value at the integer peak."""
    log_hessians: np.ndarray
    """(N, 2, 2): the negated Hessian of the surface's logarithm, in (y, x) order."""


def refine_peaks(surfaces: np.ndarray, peak_offsets: np.ndarray) -> RefinedPeaks:
    """Fit a Gaussian to the 3×3 neighborhood of each of the (N, 2) integer `peak_offsets` (dy, dx)."""
    samples = sample_surfaces(surfaces, peak_offsets + _make_offset_grid(1)[:, None])
    neighborhoods = samples.reshape(3, 3, -1).astype(np.float64)
    heights = np.maximum(neighborhoods[1, 1], 1e-6)
    # The low-pass filter makes peaks Gaussian, so their logarithm is quadratic.
    log = np.log(np.maximum(neighborhoods, 0.05 * heights))
    gradients = np.stack([log[2, 1] - log[0, 1], log[1, 2] - log[1, 0]], axis=-1) / 2
    yy = np.maximum(2 * log[1, 1] - log[0, 1] - log[2, 1], 0.02)
    xx = np.maximum(2 * log[1, 1] - log[1, 0] - log[1, 2], 0.02)
    max_yx = 0.95 * np.sqrt(yy * xx)  # keeps the matrix positive definite
    yx = (log[0, 2] + log[2, 0] - log[0, 0] - log[2, 2]) / 4
    yx = yx.clip(-max_yx, max_yx)
    log_hessians = np.stack([yy, yx, yx, xx], axis=-1).reshape(-1, 2, 2)
    newton_steps = np.linalg.solve(log_hessians, gradients[..., None])[..., 0]
    return RefinedPeaks(peak_offsets + newton_steps.clip(-1, 1), heights, log_hessians)


@dataclass(frozen=True)
class TilePeaks:
    """The displacements that N tiles measure independently, with their uncertainties."""

    points: np.ndarray
    """(N, 2): the tiles' centers (y, x), in the normalized coordinates of the `motion` module."""
    displacements: np.ndarray
    """(N, 2): the (dy, dx) from the GT to the input, in view pixels."""
    axes: np.ndarray
    """(N, 2, 2): each peak's principal axes (y, x), as rows. The axis of lower curvature is first."""
    precision: np.ndarray
    """(N, 2): the reciprocal of the standard error along each axis. It is 0 along an edge."""
    reliability: np.ndarray
    """(N,): from 0 to 1. It is 0 for a tile that has no significant peak, or several."""

    @classmethod
    def from_surfaces(cls, points: np.ndarray, surfaces: np.ndarray, applied_shifts: np.ndarray) -> Self:
        """Measure the peaks of (N, S, S) surfaces whose input tiles were offset by (N, 2) `applied_shifts`."""
        peak_offsets = locate_peaks(surfaces, np.zeros_like(applied_shifts), radius=surfaces.shape[1] // 4)
        offsets, heights, log_hessians = refine_peaks(surfaces, peak_offsets)
        hessians = log_hessians * heights[:, None, None]
        curvature, eigenvectors = np.linalg.eigh(hessians)
        curvature[:, 0] -= _CURVATURE_CROSSTALK * curvature[:, 1]
        axes = eigenvectors.swapaxes(1, 2)
        precision = (curvature - _CHANCE_CURVATURE).clip(0) / _GRADIENT_NOISE
        significance = (heights - _CHANCE_PEAK_HEIGHT) / (_RELIABLE_PEAK_HEIGHT - _CHANCE_PEAK_HEIGHT)
        is_usable = (precision[:, 1] > 0) & ~_detect_periodic_tiles(surfaces, peak_offsets, axes, curvature)
        reliability = significance.clip(0, 1) * is_usable
        return cls(points, applied_shifts + offsets, axes, precision, reliability)

    def compute_whitening(self, min_error: float) -> np.ndarray:
        """Compute the (N, 2, 2) matrices that convert a residual (dy, dx) to standard errors along each axis.

        `min_error`, in view pixels, is added in quadrature to each tile's own standard error.
        """
        error_ratio = min_error * self.precision
        effective_precision = self.precision / np.hypot(1, error_ratio)
        return self.axes * effective_precision[..., None]

    def compute_inlier_scores(self, fields: np.ndarray, tolerance: float) -> np.ndarray:
        """Score how well each tile fits (..., N, 2) displacement `fields`, as (..., N) values from 0 to 1."""
        (first_y, first_x), (second_y, second_x) = self.compute_whitening(tolerance).transpose(1, 2, 0)
        dy, dx = np.moveaxis(fields - self.displacements, -1, 0)
        squared_errors = np.square(first_y * dy + first_x * dx) + np.square(second_y * dy + second_x * dx)
        return np.exp(-squared_errors / 4)


@lru_cache(maxsize=16)
def _make_secondary_peak_grid(side: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the (K, 2) offsets to search in a square surface, their (K,) flat indices and their (K,) attenuations.

    The Hann window attenuates a peak that is far from zero offset.
    """
    offsets = _make_offset_grid(3 * side // 8)
    flat_indices = np.ravel_multi_index(tuple(offsets.T), (side, side), mode="wrap")
    squared_radii = np.square(offsets).sum(axis=1)
    return offsets, flat_indices, np.exp(-squared_radii / (0.15 * side**2))


def _detect_periodic_tiles(
    surfaces: np.ndarray, peak_offsets: np.ndarray, axes: np.ndarray, curvature: np.ndarray
) -> np.ndarray:
    """Return an (N,) mask of the tiles with a secondary peak that is separate from the primary peak or its ridge."""
    offsets, flat_indices, attenuation = _make_secondary_peak_grid(surfaces.shape[1])
    peak_heights = sample_surfaces(surfaces, peak_offsets)
    thresholds = np.maximum(_SECONDARY_PEAK_RATIO * peak_heights, 1.6 * _CHANCE_PEAK_HEIGHT)
    values = surfaces.reshape(len(surfaces), -1).take(flat_indices, axis=1) / attenuation
    tile_indices, offset_indices = np.divmod(np.flatnonzero(values > thresholds[:, None]), len(offsets))

    relative_offsets = offsets[offset_indices] - peak_offsets[tile_indices]
    along, across = np.einsum("nij,nj->in", axes[tile_indices], relative_offsets)
    is_edge = curvature[tile_indices, 0] < _CHANCE_CURVATURE
    max_across = _PEAK_RADIUS + np.abs(along) / 4 * is_edge
    is_separate_across = np.abs(across) > max_across
    is_separate_along = (np.abs(along) > 2 * _PEAK_RADIUS) & ~is_edge
    is_separate = is_separate_across | is_separate_along
    return np.bincount(tile_indices[is_separate], minlength=len(peak_offsets)) > 0
