"""The interpretation of a frame's raw values, and their conversion to the range 0..1."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from ..errors import UdcsitError
from ..image import bayer
from .versions import OLDEST_FORMAT_VERSION, get_format_spec

REINHARD_OFFSET = 0.25
DISPLAY_GAMMA = 2.2
_DIVISOR_ARRAY_LENGTH = 2**17
"""OpenCV divides longer arrays on its own threads, which then spin and take CPU time from the loader's threads."""


def reinhard[Array: Any](linear: Array) -> Array:
    """Apply the tone map of the Feng-S papers, x / (x + 0.25).

    Args:
        linear: Linear intensities, as an array or a tensor.

    Returns:
        Values in 0..1.

    Example:
        >>> transforms.reinhard(torch.tensor(0.25))
        tensor(0.5000)
    """
    return linear / (linear + REINHARD_OFFSET)


def inverse_reinhard[Array: Any](mapped: Array) -> Array:
    """Invert `reinhard`.

    Args:
        mapped: Tone-mapped values from 0 to below 1, as an array or a tensor.

    Returns:
        Linear intensities.

    Example:
        >>> transforms.inverse_reinhard(torch.tensor(0.5))
        tensor(0.2500)
    """
    return mapped / (1 - mapped) * REINHARD_OFFSET


def to_hashable_row(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return `values` as a tuple in which each list is a tuple, and each None is an empty tuple."""
    return tuple(tuple(value or ()) if isinstance(value, list | None) else value for value in values)


@dataclass(frozen=True)
class Encoding:
    """The parameters that interpret a frame's raw values. Each attribute is also a column of a dataset.

    Attributes:
        black_level: The raw value of black, for each channel.
        white_level: The raw value of white.
        white_balance: The gains of red, green and blue.
        bayer_cell: The plane index at each position of the 2×2 Bayer cell, in row-major order. Empty for a frame
            that is not Bayer planes.
        tone_map: "reinhard" for HDR values, and otherwise "none".
        gamma: The gamma to apply for display. It is 1 if the values are already gamma-encoded.
        orientation: The EXIF orientation, which rotates or flips the stored frame into the upright view.
        colour_matrix: The matrix from white-balanced camera RGB to linear sRGB, in row-major order. Empty if it is
            unknown.

    Example:
        >>> row = load_dataset("udcsit", split="train")[0]
        >>> bool(Encoding.from_row(row).normalize(row["lq"]).max() <= 1)
        True
    """

    black_level: tuple[float, ...]
    white_level: float
    white_balance: tuple[float, ...] = (1.0, 1.0, 1.0)
    bayer_cell: bayer.BayerCell = ()
    tone_map: str = "none"
    gamma: float = DISPLAY_GAMMA
    orientation: int = 1
    colour_matrix: tuple[float, ...] = ()

    @classmethod
    def create_default(cls, channel_count: int, white_level: float = 1023.0) -> "Encoding":
        """Create the encoding of a file without metadata. Its gains give natural previews for most sensors."""
        black_level = (0.0,) * channel_count
        if channel_count == 4:
            return cls(black_level, white_level, (1.9, 1.0, 1.9), bayer.SENSOR_CELLS[bayer.PLANE_COLORS])
        return cls(black_level, white_level)

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Encoding":
        """Read the encoding from a dataset's row.

        Args:
            row: A row with all its columns.

        Returns:
            The encoding of its `lq` and `gt`.

        Raises:
            UdcsitError: If `row` lacks the encoding columns.
        """
        if "orientation" not in row:
            raise UdcsitError(
                "`row` lacks the encoding columns; pass a dataset's row with all its columns. "
                "For a loader's batch, use `loader.dataset.encoding`"
            )
        values = [np.asarray(row.get(name)).tolist() for name in ENCODING_COLUMNS]
        return cls(*to_hashable_row(values))

    def to_row(self) -> dict[str, Any]:
        """Return the values of the encoding columns and of `bayer_pattern`."""
        return {**asdict(self), "bayer_pattern": bayer.format_pattern(self.bayer_cell)}

    def to_planes(self) -> "Encoding":
        """Return the encoding of the Bayer planes that are sampled from an RGB frame with this encoding."""
        black_level = tuple(self.black_level[channel] for channel in bayer.PLANE_CHANNELS)
        return replace(self, black_level=black_level, bayer_cell=bayer.UDCSIT_CELL)

    def normalize(self, codes: np.ndarray, out: np.ndarray | None = None, clip: bool = True) -> np.ndarray:
        """Scale raw values to 0..1, the range of a model's input.

        Args:
            codes: (C, H, W) raw values.
            out: A float32 array to write the result into.
            clip: Whether to clip the result to 0..1.

        Returns:
            (C, H, W) float32.
        """
        if out is None:
            out = np.empty(codes.shape, np.float32)
        # Copying a patch's rows into one buffer first is faster than converting them one by one.
        raw_values = np.ascontiguousarray(codes)
        if self.is_full_range and raw_values.dtype.char in "BH" and self.white_level < 256**raw_values.itemsize:
            _divide_integers(raw_values, int(self.white_level), out)
            if clip and raw_values.max(initial=0) > self.white_level:
                out.clip(0, 1, out=out)
            return out
        if self.tone_map == "reinhard":
            if clip:
                raw_values = raw_values.clip(0)
            out[...] = raw_values
            out += np.float32(REINHARD_OFFSET)
            return np.divide(raw_values, out, out=out)
        black_level = self._black_level_array
        out[...] = raw_values
        out -= black_level
        out /= self.white_level - black_level
        if clip:
            out.clip(0, 1, out=out)
        return out

    def to_linear(self, codes: np.ndarray) -> np.ndarray:
        """Convert raw values to linear intensities.

        Args:
            codes: (C, H, W) raw values.

        Returns:
            (C, H, W) float32. HDR values are unchanged, and all others are in 0..1.
        """
        if self.tone_map == "reinhard":
            return codes.astype(np.float32)
        return self.normalize(codes) ** (DISPLAY_GAMMA / self.gamma)

    def from_linear(self, linear: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Convert linear intensities to raw values of `dtype`. This inverts `to_linear`."""
        raw_values = linear
        if self.tone_map != "reinhard":
            black_level = self._black_level_array
            exponent = self.gamma / DISPLAY_GAMMA
            raw_values = linear.clip(0) ** exponent * (self.white_level - black_level) + black_level
        raw_values = raw_values.clip(0, self.white_level)
        if dtype.kind != "f":
            raw_values = np.rint(raw_values)
        return raw_values.astype(dtype)

    @cached_property
    def is_full_range(self) -> bool:
        """Whether the levels are 0 and 2ⁿ − 1. The builder rejects larger raw values, so they need no clipping."""
        return self.tone_map == "none" and not any(self.black_level) and math.log2(self.white_level + 1) % 1 == 0

    @property
    def _black_level_array(self) -> np.ndarray:
        """`black_level` with the shape (C, 1, 1)."""
        return np.array(self.black_level, np.float32)[:, None, None]


ENCODING_COLUMNS = tuple(field.name for field in fields(Encoding))
REQUIRED_ENCODING_COLUMNS = tuple(
    name for name in ENCODING_COLUMNS if name not in get_format_spec(OLDEST_FORMAT_VERSION).missing_encoding_columns
)
"""The encoding columns that every format version has."""


def _divide_integers(raw_values: np.ndarray, divisor: int, out: np.ndarray) -> None:
    """Write `raw_values / divisor` to `out`, bit-identical to NumPy's float32 division.

    OpenCV converts and divides in one pass, but only if the divisor is an array.
    """
    import cv2

    divisors = _get_divisor_array(divisor, raw_values.dtype)
    source = raw_values.reshape(1, -1)
    target = out.reshape(1, -1, copy=False)
    for start in range(0, source.size, divisors.size):
        segment = source[:, start : start + divisors.size]
        cv2.divide(segment, divisors[:, : segment.size], target[:, start : start + segment.size], 1, cv2.CV_32F)


@lru_cache(maxsize=8)
def _get_divisor_array(divisor: int, dtype: np.dtype) -> np.ndarray:
    return np.full((1, _DIVISOR_ARRAY_LENGTH), divisor, dtype)
