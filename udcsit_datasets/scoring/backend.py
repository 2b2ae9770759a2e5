"""The operations that scoring needs from an array library, and their implementation with NumPy and OpenCV."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np

from ..io.resources import allocate_pooled_array
from .winograd import WinogradConvolution

type Array = Any
"""An array of a backend's library. Frames are float32."""
type ConvolutionFunction = Callable[[Array], Array]
"""A function from (N, H + 2, W, input channels) to (N, H, W, output channels). It zero-pads only the columns."""


class ArrayBackend(Protocol):
    """The operations that differ between array libraries. Only `read_scalars` may wait for a device.

    Attributes:
        namespace: The library's module, for the functions that NumPy and torch have in common.
        strip_pixel_count: The approximate size of the horizontal strips on which SSIM is computed.
        feature_strip_pixel_count: The same for the strips of each feature map of LPIPS.
    """

    namespace: Any
    strip_pixel_count: int
    feature_strip_pixel_count: int

    def from_numpy(self, array: np.ndarray) -> Array:
        """Return `array` in this backend. The caller must not modify the result."""

    def allocate_like(self, array: Array) -> Array:
        """Return an uninitialized float32 array with the shape and device of `array`."""

    def read_scalars(self, scalars: Sequence[Array]) -> list[float]:
        """Return the values of zero-dimensional arrays, in one transfer."""

    def apply_gaussian_filter(self, plane: Array, radius: int, sigma: float) -> Array:
        """Return the filtered (H, W) `plane`. Within `radius` of the border, its values are unspecified."""

    def sum_weighted_planes(self, frame: Array, weights: np.ndarray) -> Array:
        """Return the (H, W) sum of the planes of `frame`, each multiplied by its entry of `weights`."""

    def sum_selected(self, values: Array, selection: Array) -> Array:
        """Return the sum of `values` where the boolean array `selection` is true."""

    def sum_blocks(self, plane: Array, tops: np.ndarray, lefts: np.ndarray) -> Array:
        """Return the sum of each block of a grid. A block starts at its top and left, and ends at the next ones."""

    def create_convolution(self, weight: np.ndarray, bias: np.ndarray) -> ConvolutionFunction:
        """Return the convolution with an (output channels, input channels, 3, 3) `weight`, followed by a ReLU."""

    def sum_channel_squares(self, features: Array) -> Array:
        """Return the sum of the squares along the last axis."""


class _NumpyBackend(ArrayBackend):
    namespace = np
    strip_pixel_count = 96 * 1024  # A strip and its intermediate results fit the CPU cache.
    feature_strip_pixel_count = 3072

    def from_numpy(self, array: np.ndarray) -> np.ndarray:
        return array

    def allocate_like(self, array: np.ndarray) -> np.ndarray:
        return allocate_pooled_array(array.shape, np.float32)

    def read_scalars(self, scalars: Sequence[Array]) -> list[float]:
        return list(map(float, scalars))

    def apply_gaussian_filter(self, plane: np.ndarray, radius: int, sigma: float) -> np.ndarray:
        import cv2

        kernel = compute_gaussian_kernel(radius, sigma)
        return cv2.sepFilter2D(plane, -1, kernel, kernel)

    def sum_weighted_planes(self, frame: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return np.einsum("c,chw->hw", weights, frame)

    def sum_selected(self, values: np.ndarray, selection: np.ndarray) -> Array:
        return values[selection].sum()

    def sum_blocks(self, plane: np.ndarray, tops: np.ndarray, lefts: np.ndarray) -> np.ndarray:
        row_sums = np.add.reduceat(plane, lefts, axis=1)
        return np.add.reduceat(row_sums, tops, axis=0, dtype=np.float64)

    def create_convolution(self, weight: np.ndarray, bias: np.ndarray) -> ConvolutionFunction:
        return WinogradConvolution(weight, bias)

    def sum_channel_squares(self, features: np.ndarray) -> np.ndarray:
        return np.vecdot(features, features)


NUMPY_BACKEND: ArrayBackend = _NumpyBackend()


@cache
def compute_gaussian_kernel(radius: int, sigma: float) -> np.ndarray:
    """Return the `2 * radius + 1` float32 weights of a Gaussian filter along one axis."""
    import cv2

    return cv2.getGaussianKernel(2 * radius + 1, sigma, cv2.CV_32F).ravel()
