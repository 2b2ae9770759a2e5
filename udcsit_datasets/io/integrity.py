"""Verification that a pair's frames are still the frames that the builder wrote."""

import math
from collections.abc import Mapping

import numpy as np
import xxhash

from ..errors import UdcsitError
from ..format.schema import PIXEL_COLUMNS, compute_map_shape
from .compression import CompactFrame
from .pair_table import PairTable

_MIN_VERIFIED_ROWS = 8
_MAX_VERIFIED_VALUES = 2**25


def compute_pixel_hash(frames: Mapping[str, np.ndarray]) -> str:
    """Return the hash of the column name, shape, dtype and bytes of each frame."""
    hasher = xxhash.xxh3_128()
    for name in sorted(frames):
        frame = frames[name]
        hasher.update(f"{name}{frame.shape}{frame.dtype}".encode())
        hasher.update(frame.data)
    return hasher.hexdigest()


def read_frames_if_intact(pairs: PairTable, row: int) -> dict[str, np.ndarray] | None:
    """Return a row's stored frames, or None unless they match its "pixel_hash" column."""
    frames = {name: np.asarray(pairs.get_column(name)[row]) for name in PIXEL_COLUMNS if pairs.has_column(name)}
    if pairs.has_column("pixel_hash") and compute_pixel_hash(frames) == pairs.table["pixel_hash"][row].as_py():
        return frames
    return None


def is_row_intact(pairs: PairTable, row: int) -> bool:
    """Return whether a shard's row matches its hash or, if it is compact, the checksums of its blocks."""
    try:
        if not isinstance(pairs.get_column("lq")[row], CompactFrame) or pairs.has_column("mask"):
            return read_frames_if_intact(pairs, row) is not None
        for name in filter(pairs.has_column, ("lq", "gt")):  # Decompressing them for the hash would be much slower.
            pairs.get_column(name)[row].verify_checksums()
    except UdcsitError:
        return False
    return True


def verify_sampled_rows(pairs: PairTable) -> None:
    """Apply `read_verified_frames` to evenly spaced rows. A `map` changes most rows, so a sample detects it."""
    max_row_count = max(_MIN_VERIFIED_ROWS, _MAX_VERIFIED_VALUES // math.prod(pairs.shapes[0]))
    row_count = min(len(pairs), max_row_count)
    for row in np.linspace(0, len(pairs) - 1, row_count).astype(int).tolist():
        read_verified_frames(pairs, row)


def read_verified_frames(pairs: PairTable, row: int) -> dict[str, np.ndarray] | None:
    """Return a row's stored frames, or None if the columns that its hash covers are not all present.

    Raises:
        UdcsitError: If the frames differ from those that were built, so their levels and maps may be wrong.
    """
    frames = read_frames_if_intact(pairs, row)
    if frames is None and pairs.has_column("pixel_hash") and pairs.has_column("gt"):
        raise UdcsitError(
            f"pair {pairs.ids[row]}: its frames do not match its pixel_hash, so its levels and maps may not apply. "
            "If a `map` changed them, use the loader's `transform` instead, or call "
            '`remove_columns("pixel_hash")` to confirm that their scale and geometry are unchanged. '
            "Otherwise the shard is corrupt; run `udcsit verify`"
        )
    return frames


def validate_frame_metadata(pairs: PairTable) -> None:
    """Raise UdcsitError if a `map` has cropped or scaled the first row's frames, which invalidates maps or levels."""
    for name in filter(pairs.has_column, ("lq", "gt")):
        _validate_frame_shape(pairs, name)
        _validate_frame_scale(pairs, name)


def _validate_frame_shape(pairs: PairTable, name: str) -> None:
    column = pairs.get_column(name)
    shape = column[0].shape
    is_valid = len(shape) == 3 and column.shape in ((), shape)
    if is_valid and pairs.has_column("saturated_map"):
        is_valid = pairs.get_column("saturated_map")[0].shape == compute_map_shape(*shape[1:])
    if not is_valid:
        raise UdcsitError(
            f"`{name}` has been cropped or reshaped to {shape}, so the maps no longer match it. "
            "Use the loader's `size` or `transform`, or `udcsit build --crop`"
        )


def _validate_frame_scale(pairs: PairTable, name: str) -> None:
    encoding = pairs.encodings[0]
    has_integer_scale = encoding.tone_map == "none" and encoding.white_level >= 255
    if not has_integer_scale and not encoding.is_full_range:
        return
    frame = pairs.get_column(name)[0]
    # One row of pixels is cheap to read, and nearly always makes reading the entire frame unnecessary.
    center_row = frame.shape[1] // 2
    center_maximum = frame[..., center_row : center_row + 1, :].max()
    if has_integer_scale and center_maximum < 2 and np.asarray(frame).max() < 2 and not read_frames_if_intact(pairs, 0):
        raise UdcsitError(
            f"`{name}` has been scaled to 0..1, but its white_level is still {encoding.white_level:g}. "
            "Remove that `map`, since the loaders scale the frames themselves"
        )
    if encoding.is_full_range and center_maximum > 2 * encoding.white_level:
        raise UdcsitError(
            f"`{name}` has been scaled beyond its white_level of {encoding.white_level:g}; remove that `map`"
        )
