"""Bayer geometry. The plane order is always G (red row), R, B, G (blue row)."""

from collections.abc import Iterable
from itertools import permutations
from typing import Any

import numpy as np

from ..errors import UdcsitError

BayerCell = tuple[int, ...]
"""The plane index at each position of a mosaic's 2×2 Bayer cell, in row-major order."""

PLANE_COLORS = "GRBG"
PLANE_CHANNELS = (1, 0, 2, 1)
"""The index of the RGB channel that each plane samples."""
UDCSIT_CELL: BayerCell = (0, 2, 1, 3)
"""UDC-SIT's frames are the transpose of a GRBG sensor's."""
SENSOR_CELLS: dict[str, BayerCell] = {
    "GRBG": (0, 1, 2, 3),
    "RGGB": (1, 0, 3, 2),
    "BGGR": (2, 3, 0, 1),
    "GBRG": (3, 2, 1, 0),
}
BAYER_CELLS: tuple[BayerCell, ...] = tuple(permutations(range(4)))
_RGB_PLANES_BY_PLANE_COUNT = {1: [0, 0, 0], 3: [0, 1, 2], 4: [1, 0, 2]}
_COLORS_BY_PLANE_COUNT = {1: [1], 3: [0, 1, 2], 4: list(PLANE_CHANNELS)}


def validate_cell(cell: Iterable[int] | None) -> BayerCell:
    """Return `cell` as a tuple. Raise UdcsitError unless it is a permutation of the four plane indices."""
    plane_indices = None if cell is None else tuple(map(int, cell))
    if plane_indices is None or plane_indices not in BAYER_CELLS:
        raise UdcsitError(
            f"cell={plane_indices} is not a Bayer cell; pass row['bayer_cell'] or loader.dataset.encoding.bayer_cell, "
            f"which is {UDCSIT_CELL} for UDC-SIT"
        )
    return plane_indices


def format_pattern(cell: BayerCell) -> str:
    """Return the colours of `cell` in row-major order, such as "GBRG"."""
    return "".join(PLANE_COLORS[plane] for plane in cell)


def get_plane_offsets(cell: BayerCell) -> list[tuple[int, int]]:
    """Return each plane's (row, column) within `cell`."""
    return [divmod(list(cell).index(plane), 2) for plane in range(4)]


def find_plane_order(colors: str) -> tuple[list[int], BayerCell]:
    """Return the indices that reorder planes of `colors`, such as "RGGB" or "RGBG", to G, R, B, G, and their cell.

    The first green in `colors` is in the same row as whichever of red and blue comes first.
    """
    red = colors.index("R")
    blue = colors.index("B")
    first_green = colors.index("G")
    last_green = colors.rindex("G")
    if red < blue:
        return [first_green, red, blue, last_green], SENSOR_CELLS.get(colors, SENSOR_CELLS["RGGB"])
    return [last_green, red, blue, first_green], SENSOR_CELLS.get(colors, SENSOR_CELLS["BGGR"])


def pack[Array: Any](mosaic: Array, cell: Iterable[int] | None = None) -> Array:
    """Split a Bayer mosaic into the planes G, R, B, G.

    Args:
        mosaic: A (..., 2H, 2W) array or tensor.
        cell: The plane index at each position of the 2×2 Bayer cell, as in a row's `bayer_cell`. It is required,
            because it differs between datasets.

    Returns:
        The (..., 4, H, W) planes, of the same type as `mosaic`.

    Raises:
        UdcsitError: If `cell` is missing or is not a Bayer cell.

    Example:
        >>> transforms.pack(torch.tensor([[10, 30], [20, 40]]), cell=(0, 2, 1, 3)).flatten()
        tensor([10, 20, 30, 40])
    """
    *batch_shape, mosaic_height, mosaic_width = mosaic.shape
    height, width = mosaic_height // 2, mosaic_width // 2
    planes = _allocate_like(mosaic, (*batch_shape, 4, height, width))
    for plane, (y, x) in enumerate(get_plane_offsets(validate_cell(cell))):
        planes[..., plane, :, :] = mosaic[..., y : 2 * height : 2, x : 2 * width : 2]
    return planes


def unpack[Array: Any](planes: Array, cell: Iterable[int] | None = None) -> Array:
    """Interleave the planes G, R, B, G into their Bayer mosaic.

    Args:
        planes: A (..., 4, H, W) array or tensor.
        cell: The plane index at each position of the 2×2 Bayer cell, as in a row's `bayer_cell`. It is required unless
            `planes` is a `BayerImage`, as a loader's frames are.

    Returns:
        The (..., 2H, 2W) mosaic, of the same type as `planes`.

    Raises:
        UdcsitError: If `cell` is unknown or is not a Bayer cell.

    Example:
        >>> row = load_dataset("udcsit", split="train")[0]
        >>> transforms.unpack(row["gt"], row["bayer_cell"]).ndim
        2
    """
    if cell is None:
        cell = getattr(planes, "cell", None)
    offsets = get_plane_offsets(validate_cell(cell))
    *batch_shape, _, height, width = planes.shape
    mosaic = _allocate_like(planes, (*batch_shape, 2 * height, 2 * width))
    for plane, (y, x) in enumerate(offsets):
        mosaic[..., y::2, x::2] = planes[..., plane, :, :]
    return mosaic


def _allocate_like(template: Any, shape: tuple[int, ...]) -> Any:
    """Return an uninitialized array or tensor of `shape`, with the type and dtype of `template`."""
    return np.empty(shape, template.dtype) if isinstance(template, np.ndarray) else template.new_empty(shape)


def sample_planes(rgb: np.ndarray, cell: BayerCell = UDCSIT_CELL) -> np.ndarray:
    """Return the (4, H, W) planes that a Bayer sensor would record from a (3, 2H, 2W) frame."""
    channel_offsets = zip(PLANE_CHANNELS, get_plane_offsets(cell), strict=True)
    return np.stack([rgb[channel, y::2, x::2] for channel, (y, x) in channel_offsets])


class BayerCellConversion:
    """A lossless, invertible conversion of planes from one Bayer cell to another, without interpolation.

    The mosaic is transposed if the cells differ in which green is in red's row, as those of UDC-SIT and its sensor do.
    It is then padded by reflection with one photosite at both ends of each axis along which the pattern must shift.
    """

    def __init__(self, source_cell: BayerCell, target_cell: BayerCell) -> None:
        self._source_cell = source_cell
        self._target_cell = target_cell
        self._is_transposed = _is_first_green_in_red_row(source_cell) != _is_first_green_in_red_row(target_cell)
        red_y, red_x = get_plane_offsets(source_cell)[1]
        if self._is_transposed:
            red_y, red_x = red_x, red_y
        target_y, target_x = get_plane_offsets(target_cell)[1]
        self._row_padding = abs(red_y - target_y)
        self._column_padding = abs(red_x - target_x)

    def apply(self, planes: Any) -> Any:
        """Convert (..., 4, H, W) planes from the source cell to the target cell."""
        mosaic = self._transpose_if_needed(unpack(planes, self._source_cell))
        height, width = mosaic.shape[-2:]
        rows = compute_reflection_indices(height, self._row_padding, self._row_padding)
        columns = compute_reflection_indices(width, self._column_padding, self._column_padding)
        return pack(mosaic[..., rows, :][..., columns], self._target_cell)

    def invert(self, planes: Any) -> Any:
        """Convert (..., 4, H, W) planes from the target cell to the source cell, and remove the padding."""
        mosaic = unpack(planes, self._target_cell)
        height, width = mosaic.shape[-2:]
        rows = slice(self._row_padding, height - self._row_padding)
        columns = slice(self._column_padding, width - self._column_padding)
        return pack(self._transpose_if_needed(mosaic[..., rows, columns]), self._source_cell)

    def _transpose_if_needed(self, mosaic: Any) -> Any:
        return mosaic.swapaxes(-1, -2) if self._is_transposed else mosaic


def _is_first_green_in_red_row(cell: BayerCell) -> bool:
    (green_y, _), (red_y, _), *_ = get_plane_offsets(cell)
    return green_y == red_y


def compute_reflection_indices(length: int, before: int, after: int) -> np.ndarray:
    """Return the indices that pad an axis of `length` by reflection. `before` and `after` may exceed `length`."""
    return np.pad(np.arange(length), (before, after), "reflect")


def convert_planes_to_rgb[Array: Any](planes: Array) -> Array:
    """Convert an array or a tensor of (..., C, H, W) gray, RGB or Bayer planes to a new one of (..., 3, H, W) RGB.

    The two greens of Bayer planes are averaged.
    """
    plane_count = planes.shape[-3]
    rgb = planes[..., _RGB_PLANES_BY_PLANE_COUNT[plane_count], :, :]
    if plane_count == 4:
        rgb[..., 1, :, :] = (planes[..., 0, :, :] + planes[..., 3, :, :]) / 2
    return rgb


def convert_rgb_to_planes(rgb: np.ndarray, plane_count: int) -> np.ndarray:
    """Convert a (3, ...) RGB array to (plane_count, ...): green for 1 plane, RGB for 3, and the Bayer planes for 4."""
    return rgb[_COLORS_BY_PLANE_COUNT[plane_count]]
