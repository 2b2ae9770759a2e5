"""The bands of pixel rows in which a plain frame or mask is read by byte range, and their checksums.

A record batch has the checksums of its frames in its custom metadata, which other Arrow readers ignore.
"""

import base64
import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash

from ..format.schema import PIXEL_COLUMNS

_BAND_HEIGHT = 8
_CHECKSUM_DTYPE = np.dtype("<u4")
_METADATA_KEYS = {name: f"udcsit:band_checksums:{name}".encode() for name in PIXEL_COLUMNS}


class BandLayout:
    """The blocks of a plain frame or mask: for each plane, its bands of `_BAND_HEIGHT` rows."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._shape = shape
        self._dtype = dtype
        self._bands_per_plane = math.ceil(shape[-2] / _BAND_HEIGHT)
        boundaries = _compute_band_boundaries(shape, dtype)
        self.starts = boundaries[:-1]
        self.stops = boundaries[1:]

    def list_block_runs(self, rows: range, columns: range) -> list[range]:
        """Return, for each plane, the indices of the bands that a window overlaps."""
        first_band = rows.start // _BAND_HEIGHT
        stop_band = math.ceil(rows.stop / _BAND_HEIGHT)
        plane_starts = range(0, len(self.starts), self._bands_per_plane)
        return [range(plane_start + first_band, plane_start + stop_band) for plane_start in plane_starts]

    def decode_window(self, rows: range, columns: range, chunks: Sequence[memoryview]) -> np.ndarray:
        """Crop a window from the bands that `list_block_runs` lists for it."""
        bands = np.frombuffer(b"".join(chunks), self._dtype).reshape(*self._shape[:-2], -1, self._shape[-1])
        top = rows.start % _BAND_HEIGHT
        return bands[..., top : top + len(rows), columns.start : columns.stop]


@cache
def _compute_band_boundaries(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return the byte offset of each band, and then the frame's size. All frames of one shape share the result."""
    height, width = shape[-2:]
    plane_count = math.prod(shape[:-2])
    first_rows = (height * np.arange(plane_count)[:, None] + np.arange(0, height, _BAND_HEIGHT)).ravel()
    return np.append(first_rows, plane_count * height) * width * dtype.itemsize


def compute_band_checksum(band: memoryview) -> int:
    """Return the low 32 bits of the XXH3-64 hash of `band`."""
    return xxhash.xxh3_64_intdigest(band) & 0xFFFF_FFFF


def encode_band_checksums(rows: Sequence[Mapping[str, Any]]) -> dict[bytes, bytes]:
    """Return the custom metadata of a record batch of `rows`. It has a key for each pixel column of arrays."""
    metadata = {}
    for name, key in _METADATA_KEYS.items():
        first_frame = rows[0].get(name)
        if not isinstance(first_frame, np.ndarray):
            continue
        spans = list(pairwise(_compute_band_boundaries(first_frame.shape, first_frame.dtype).tolist()))
        contents = (np.ascontiguousarray(row[name]).data.cast("B") for row in rows)
        checksums = [compute_band_checksum(content[start:stop]) for content in contents for start, stop in spans]
        metadata[key] = base64.b64encode(np.array(checksums, _CHECKSUM_DTYPE).data)
    return metadata


def decode_band_checksums(metadata: Mapping[bytes, bytes], row_count: int) -> dict[str, np.ndarray]:
    """Return the (`row_count`, bands) checksums of each column that has them. Raise ValueError if they are corrupt."""
    return {
        name: np.frombuffer(base64.b64decode(metadata[key], validate=True), _CHECKSUM_DTYPE).reshape(row_count, -1)
        for name, key in _METADATA_KEYS.items()
        if key in metadata
    }
