"""A 3×3 convolution for NumPy, by Winograd's minimal filtering algorithm F(4×4, 3×3).

Each 4×4 tile of the output takes 36 multiplications per pair of channels, where the direct form takes 144. The
matrices are those of Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (CVPR 2016).
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

TILE_SIZE = 4
_WINDOW_SIZE = TILE_SIZE + 2


def _expand_to_two_axes(matrix: list[list[float]]) -> np.ndarray:
    """Return the matrix that applies `matrix` along both axes of a flattened square."""
    return np.kron(matrix, matrix).astype(np.float32)


_INPUT_TRANSFORM = _expand_to_two_axes(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
_KERNEL_TRANSFORM = _expand_to_two_axes(
    [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ]
)
_OUTPUT_TRANSFORM = _expand_to_two_axes(
    [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ]
)
_UNIT_PRODUCT_INDEX = _WINDOW_SIZE + 1
"""The column of `_OUTPUT_TRANSFORM` that is all ones, so that a bias added to this product reaches the whole tile."""


class WinogradConvolution:
    """A convolution with an (output channels, input channels, 3, 3) `weight` and a `bias`, followed by a ReLU."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray) -> None:
        output_channels, input_channels, *_ = weight.shape
        kernels = _KERNEL_TRANSFORM @ weight.reshape(-1, 9).T
        self._kernels = kernels.reshape(-1, output_channels, input_channels).swapaxes(1, 2)
        self._bias = bias

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Map (N, H + 2, W, input channels) float32 to (N, H, W, output channels). Only columns are zero-padded."""
        batch_size, row_count, width, input_channels = rows.shape
        height = row_count - 2
        tiled_height, tiled_width = (TILE_SIZE * math.ceil(length / TILE_SIZE) for length in (height, width))
        padded = np.pad(rows, [(0, 0), (0, tiled_height - height), (1, 1 + tiled_width - width), (0, 0)])
        windows = sliding_window_view(padded, (_WINDOW_SIZE, _WINDOW_SIZE), axis=(1, 2))[:, ::TILE_SIZE, ::TILE_SIZE]
        grid_shape = windows.shape[:3]

        transformed = _INPUT_TRANSFORM @ windows.transpose(4, 5, 0, 1, 2, 3).reshape(_WINDOW_SIZE**2, -1)
        products = transformed.reshape(_WINDOW_SIZE**2, -1, input_channels) @ self._kernels
        products[_UNIT_PRODUCT_INDEX] += self._bias
        tiles = _OUTPUT_TRANSFORM @ products.reshape(_WINDOW_SIZE**2, -1)
        np.maximum(tiles, 0, out=tiles)

        tiles = tiles.reshape(TILE_SIZE, TILE_SIZE, *grid_shape, -1).transpose(2, 3, 0, 4, 1, 5)
        return tiles.reshape(batch_size, tiled_height, tiled_width, -1)[:, :height, :width]
