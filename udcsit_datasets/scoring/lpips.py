"""LPIPS 0.1 with VGG-16 (Zhang et al., CVPR 2018), for frames of any backend.

Horizontal strips stream through the network. Each layer keeps the rows that its next strip needs, so the result is
that of the whole frame, no row is computed twice, and the memory does not depend on the frame's height.
"""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from importlib.resources import files

import numpy as np

from ..errors import UdcsitError
from ..format.encoding import Encoding
from ..image.visualization import to_rgb
from .backend import Array, ArrayBackend, ConvolutionFunction
from .vgg_weights import INPUT_MEAN, INPUT_STD, load_vgg16_stages
from .winograd import TILE_SIZE

NETWORK_NAME = "VGG-16"
_MIN_SIZE = 16
"""Four poolings leave one pixel of it."""
_NORM_EPSILON = 1e-8


class Lpips:
    """The LPIPS network, with its weights on the device of `backend`. Several threads may use one instance.

    Raises:
        UdcsitError: If the VGG-16 weights are not cached and cannot be downloaded.
    """

    def __init__(self, backend: ArrayBackend) -> None:
        self._backend = backend
        self._stages = [
            [backend.create_convolution(weight, bias) for weight, bias in convolutions]
            for convolutions in load_vgg16_stages()
        ]
        self._channel_weights = list(map(backend.from_numpy, _read_channel_weights()))
        self._mean = backend.from_numpy(np.array(INPUT_MEAN, np.float32))
        self._std = backend.from_numpy(np.array(INPUT_STD, np.float32))

    def compute_distance(self, prediction: Array, gt: Array, encoding: Encoding) -> float:
        """Return the LPIPS of two (C, H, W) float32 frames, which are clamped to 0..1 and rendered with `to_rgb`.

        Raises:
            UdcsitError: If the frames are smaller than 16×16.
        """
        _, height, width = gt.shape
        if min(height, width) < _MIN_SIZE:
            raise UdcsitError(f"LPIPS needs frames of at least {_MIN_SIZE}×{_MIN_SIZE}; got {height}×{width}")
        terms: list[Array] = []
        strips = self._render_strips(prediction, gt, encoding)
        for stage_index, layers in enumerate(self._stages):
            if stage_index:
                strips = map(self._apply_max_pooling, strips)
            for convolve in layers:
                strips = self._convolve_strips(strips, convolve)
            pixel_count = (height >> stage_index) * (width >> stage_index)
            strips = self._record_distances(strips, self._channel_weights[stage_index] / pixel_count, terms)
        for _ in strips:  # Consuming the last stage runs all of them.
            pass
        return sum(self._backend.read_scalars(terms))

    def _render_strips(self, prediction: Array, gt: Array, encoding: Encoding) -> Iterator[Array]:
        """Yield the network's input as (2, rows, W, 3) strips."""
        xp = self._backend.namespace
        _, height, width = gt.shape
        strip_height = self._compute_strip_height(width)
        for top in range(0, height, strip_height):
            frames = xp.stack([frame[:, top : top + strip_height] for frame in (prediction, gt)])
            srgb = to_rgb(frames.clip(0, 1), encoding.white_balance, encoding.gamma)
            yield (xp.moveaxis(srgb, 1, -1) - self._mean) / self._std

    def _compute_strip_height(self, width: int) -> int:
        """Return a multiple of `TILE_SIZE`, which is even, so that no pooling window spans two strips."""
        row_count = self._backend.feature_strip_pixel_count // width
        return TILE_SIZE * max(1, row_count // TILE_SIZE)

    def _convolve_strips(self, strips: Iterable[Array], convolve: ConvolutionFunction) -> Iterator[Array]:
        """Yield the output strips of one layer for a sequence of input strips of any heights."""
        xp = self._backend.namespace
        pending_strips: list[Array] = []
        for strip in strips:
            if not pending_strips:
                zero_row = xp.zeros_like(strip[:, :1])
                pending_strips.append(zero_row)
                strip_height = self._compute_strip_height(strip.shape[2])
            pending_strips.append(strip)
            while sum(rows.shape[1] for rows in pending_strips) >= strip_height + 2:
                rows = xp.concatenate(pending_strips, axis=1)
                pending_strips = [rows[:, strip_height:]]
                yield convolve(rows[:, : strip_height + 2])
        yield convolve(xp.concatenate([*pending_strips, zero_row], axis=1))

    def _apply_max_pooling(self, strip: Array) -> Array:
        """Return the maximum of each 2×2 window. An odd last row or column is discarded."""
        xp = self._backend.namespace
        row_maxima = xp.maximum(strip[:, :-1:2], strip[:, 1::2])
        return xp.maximum(row_maxima[:, :, :-1:2], row_maxima[:, :, 1::2])

    def _record_distances(self, strips: Iterable[Array], channel_weights: Array, terms: list[Array]) -> Iterator[Array]:
        """Yield `strips` unchanged, and append to `terms` each one's weighted sum of squared feature differences."""
        xp = self._backend.namespace
        for strip in strips:
            norms = xp.sqrt(self._backend.sum_channel_squares(strip) + _NORM_EPSILON)
            differences, gt_features = strip / norms[..., None]
            differences -= gt_features
            differences *= xp.sqrt(channel_weights)
            terms.append(self._backend.sum_channel_squares(differences).sum())
            yield strip


def disable_blas_threading() -> AbstractContextManager[object]:
    """Limit NumPy's matrix products to one thread each, around work that computes LPIPS on every core."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


def _read_channel_weights() -> list[np.ndarray]:
    """Return the learned, non-negative weight of each channel, by stage."""
    lines = files(__package__).joinpath("lpips_weights.txt").read_text("utf-8").splitlines()
    return [np.array(line.split(), np.float32) for line in lines if not line.startswith("#")]
