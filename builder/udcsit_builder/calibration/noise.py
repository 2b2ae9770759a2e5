"""Estimation of shot noise and read noise from the flat areas of inputs.

Each 8×8 block is transformed with a DCT. White noise has equal and independent energy in every coefficient, so
selecting flat blocks by their low frequencies does not bias the variance that their high frequencies give.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy import fft, optimize

from .samples import RawPair

_BLOCK_SIZE = 8
_MAX_BLOCKS_PER_PAIR = 12_000
_FREQUENCY_BANDS = ((1, 5), (5, 8), (9, 15))
"""The low, middle and high bands, as ranges of the sum of a coefficient's two indices."""
_LEVEL_BIN_COUNT = 16
_MIN_BLOCKS_PER_BIN = 20
_FLAT_FRACTION = 0.2
_CLIPPING_MARGIN_SIGMAS = 3.5
"""Clipping reduces the variance of blocks whose mean is within this many standard deviations of black or white."""
_MAX_BAND_RATIO = 1.25
"""Above this ratio of middle to high frequencies, flat blocks contain texture or resampled noise."""


class Noise(NamedTuple):
    """The variance at the light level x is `shot` · x + `read`²."""

    shot: float
    read: float


def measure_blocks(pair: RawPair) -> np.ndarray:
    """Measure a sample of the blocks of a pair's input.

    Returns:
        A row for each block: its mean, its distance from white, its quantization variance, and its mean energy in each
        of `_FREQUENCY_BANDS`. All are in linear light.
    """
    plane_count, height, width = pair.lq.shape
    row_count = height // _BLOCK_SIZE
    column_count = width // _BLOCK_SIZE
    cropped = pair.lq[:, : row_count * _BLOCK_SIZE, : column_count * _BLOCK_SIZE]
    grid = cropped.reshape(plane_count, row_count, _BLOCK_SIZE, column_count, _BLOCK_SIZE).swapaxes(2, 3)
    stride = 1 + plane_count * row_count * column_count // _MAX_BLOCKS_PER_PAIR
    raw_blocks = grid.reshape(plane_count, -1, _BLOCK_SIZE**2)[:, ::stride].astype(np.float32)
    blocks = pair.encoding.to_linear(raw_blocks)
    means = blocks.mean(axis=-1).ravel()

    quantization_steps = np.zeros_like(means)
    if pair.lq.dtype.kind != "f":
        quantization_steps = (pair.encoding.to_linear(raw_blocks + 1) - blocks).mean(axis=-1).ravel()
    energies = np.square(fft.dctn(blocks.reshape(-1, _BLOCK_SIZE, _BLOCK_SIZE), axes=(1, 2), norm="ortho"))
    frequencies = np.add.outer(np.arange(_BLOCK_SIZE), np.arange(_BLOCK_SIZE))
    bands = [
        energies[:, (start <= frequencies) & (frequencies < stop)].mean(axis=1) for start, stop in _FREQUENCY_BANDS
    ]
    plane_maxima = np.repeat(blocks.max(axis=(1, 2)), blocks.shape[1])
    return np.stack([means, plane_maxima - means, quantization_steps**2 / 12, *bands], axis=1)


def estimate_noise(block_measurements: Iterable[np.ndarray]) -> Noise | None:
    """Fit the noise to the results of `measure_blocks`. Return None if the flat blocks show no white noise."""
    blocks = np.concatenate(list(block_measurements), dtype=np.float64)
    blocks = blocks[(blocks[:, 0] > 0) & (blocks[:, -1] > 0)]
    if not len(blocks):
        return None
    min_level, max_level = np.quantile(blocks[:, 0], (0.001, 0.999))
    bin_edges = np.geomspace(min_level, max_level, _LEVEL_BIN_COUNT + 1)[1:-1]
    bin_indices = np.searchsorted(bin_edges, blocks[:, 0])
    bin_means = [_average_flat_blocks(blocks[bin_indices == index]) for index in range(_LEVEL_BIN_COUNT)]
    bins = np.array([values for values in bin_means if values is not None]).reshape(-1, blocks.shape[1])
    levels, _, quantization_variances, _, middle_energies, variances = bins.T

    is_noise = (middle_energies < _MAX_BAND_RATIO * variances) & (variances > 2 * quantization_variances)
    if is_noise.sum() < max(2, len(bins) / 2):
        return None
    # Dividing by the variance makes the fit minimize relative errors, so the dark bins determine the read noise.
    design = np.stack([levels, np.ones_like(levels)], axis=1) / variances[:, None]
    targets = 1 - quantization_variances / variances
    (shot, read_variance), _ = optimize.nnls(design[is_noise], targets[is_noise])
    return Noise(float(shot), float(np.sqrt(read_variance)))


def _average_flat_blocks(blocks: np.ndarray) -> np.ndarray | None:
    """Return the mean measurements of the flattest `blocks` that are not clipped, or None if they are too few."""
    if len(blocks) * _FLAT_FRACTION < _MIN_BLOCKS_PER_BIN:
        return None
    means, headrooms, _, low_energies, _, high_energies = blocks.T
    margin = _CLIPPING_MARGIN_SIGMAS * np.sqrt(np.median(high_energies))
    is_unclipped = np.minimum(means, headrooms) > margin
    flat_count = int(is_unclipped.sum() * _FLAT_FRACTION)
    if flat_count < _MIN_BLOCKS_PER_BIN:
        return None
    flat_indices = np.argsort(low_energies[is_unclipped], kind="stable")[:flat_count]
    return blocks[is_unclipped][flat_indices].mean(axis=0)
