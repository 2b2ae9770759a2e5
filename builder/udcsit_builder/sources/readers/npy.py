"""Frames in `.npy` files, and the lossless conversion of planes to their stored dtype."""

import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from tokenize import TokenError
from typing import IO, Self

import cv2
import numpy as np

from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.io.resources import allocate_pooled_array

from ..archives import spooled_frames
from ..model import Frame, FrameHeader, SourceFile, validate_frame_shape

CHANNEL_COUNTS = (1, 3, 4)
_MAX_HEADER_BYTES = 2**14
_VALUES_PER_CHUNK = 320_000
"""A chunk of this size stays in the CPU cache while it is cast, validated and split into planes."""
_HEADER_ERRORS = (ValueError, TypeError, LookupError, SyntaxError, TokenError, RecursionError, OverflowError)
"""NumPy passes the header to `ast` and its `descr` to `np.dtype`, and propagates their errors."""


@dataclass(frozen=True)
class NpyReader:
    """A reader for a `.npy` array of shape (H, W), (H, W, C) or (C, H, W).

    Attributes:
        source_file: The file.
        dtype: The dtype in which the frame is stored.
        encoding: The frame's encoding, if it is known. None selects the default for the array's channels and dtype.
    """

    source_file: SourceFile
    dtype: str = "uint16"
    encoding: Encoding | None = None

    def read_header(self) -> FrameHeader:
        """Return the stored shape and dtype, without reading any pixels."""
        if self.source_file.known_shape:
            return FrameHeader(self.source_file.known_shape, self.dtype)
        return FrameHeader(self._read_layout().frame_shape, self.dtype)

    def read_frame(self) -> Frame:
        """Read the array as (C, H, W) planes of `dtype`."""
        if not self.source_file.known_shape:
            layout = self._read_layout()
            if layout.is_interleaved:
                encoding = self._select_encoding(layout.frame_shape[0], layout.dtype)
                chunks = layout.read_chunks(self.source_file)
                return Frame(_convert_chunks(self.source_file, layout.frame_shape, chunks, self.dtype), encoding)
        planes = parse_planes(self.source_file, self.source_file.read_bytes())
        encoding = self._select_encoding(len(planes), planes.dtype)
        return Frame(convert_planes(self.source_file, planes, self.dtype), encoding)

    def _read_layout(self) -> _NpyLayout:
        with self.source_file.path.open("rb") as file:
            return _NpyLayout.from_file(self.source_file, file, self.source_file.path.stat().st_size)

    def _select_encoding(self, channel_count: int, file_dtype: np.dtype) -> Encoding:
        if self.encoding is None:
            is_8_bit_image = file_dtype == np.uint8 and channel_count < 4
            return Encoding.create_default(channel_count, 255.0 if is_8_bit_image else 1023.0)
        expected_count = len(self.encoding.black_level)
        if channel_count != expected_count:
            raise self.source_file.make_error(f"it has {channel_count} channels, and must have {expected_count}")
        return self.encoding


@dataclass(frozen=True)
class _NpyLayout:
    """The array layout that a `.npy` header states, and the (C, H, W) shape of its frame."""

    array_shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool
    data_offset: int
    frame_shape: tuple[int, int, int]

    @classmethod
    def from_file(cls, source_file: SourceFile, file: IO[bytes], file_size: int) -> Self:
        """Parse the header in `file`. Raise UdcsitError unless it describes a frame that fits in `file_size` bytes."""
        try:
            if np.lib.format.read_magic(file) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
            if any(isinstance(length, bool) for length in shape):
                raise ValueError(f"its shape is {shape}")
        except _HEADER_ERRORS as error:
            raise source_file.make_error(f"not a NumPy array file, or a truncated one ({error})") from None
        if dtype.kind not in "uif":
            contents = "pickled objects, which are never loaded" if dtype.hasobject else f"{dtype} values"
            raise source_file.make_error(f"it holds {contents}; save a plain numeric array")

        frame_shape: tuple[int, ...]
        if len(shape) == 2:
            frame_shape = (1, *shape)
        elif find_channel_axis(source_file, shape) == 2:
            frame_shape = (shape[2], *shape[:2])
        else:
            frame_shape = shape
        layout = cls(shape, dtype, fortran_order, file.tell(), validate_frame_shape(source_file, frame_shape))
        expected_size = layout.data_offset + math.prod(shape) * dtype.itemsize
        if file_size < expected_size:
            raise source_file.make_error(
                f"truncated: it has {file_size:,} of {expected_size:,} bytes; copy or download it again"
            )
        return layout

    @property
    def is_channels_last(self) -> bool:
        return len(self.array_shape) == 3 and self.array_shape[2] in CHANNEL_COUNTS

    @property
    def is_interleaved(self) -> bool:
        """Whether the array is (H, W, C) in C order, so that each row of the frame is contiguous in the file."""
        return self.is_channels_last and not self.fortran_order

    def view_planes(self, content: np.ndarray) -> np.ndarray:
        """Return a (C, H, W) view of the file's `content`."""
        values = np.frombuffer(content, self.dtype, math.prod(self.array_shape), self.data_offset)
        values = values.reshape(self.array_shape, order="F" if self.fortran_order else "C")
        if values.ndim == 2:
            return values[None]
        return values.transpose(2, 0, 1) if self.is_channels_last else values

    def read_chunks(self, source_file: SourceFile) -> Iterator[np.ndarray]:
        """Yield (C, rows, W) chunks of an interleaved file. Each is read on demand, so it is still in the CPU cache."""
        row_shape = self.array_shape[1:]
        row_bytes = math.prod(row_shape) * self.dtype.itemsize
        chunk_sizes = [len(rows) * row_bytes for rows in _split_rows(self.frame_shape)]
        buffers = source_file.read_chunks([self.data_offset, *chunk_sizes])
        for buffer in islice(buffers, 1, None):  # the first buffer is the header
            yield buffer.view(self.dtype).reshape(-1, *row_shape).transpose(2, 0, 1)


def find_channel_axis(source_file: SourceFile, shape: tuple[int, ...]) -> int:
    """Return the index of a three-dimensional array's channel axis, or raise UdcsitError if it has none."""
    for axis in (2, 0):
        if len(shape) == 3 and shape[axis] in CHANNEL_COUNTS:
            return axis
    raise source_file.make_error(f"its shape is {shape}, and a frame must have 1, 3 or 4 channels, first or last")


def parse_planes(source_file: SourceFile, content: np.ndarray) -> np.ndarray:
    """Return the (C, H, W) planes in `content`, the bytes of a `.npy` file or of a compact spool file."""
    if spooled_frames.is_compact_frame(source_file, content):
        return spooled_frames.decompress_spooled_frame(source_file, content)
    header_stream = io.BytesIO(content[:_MAX_HEADER_BYTES].tobytes())
    return _NpyLayout.from_file(source_file, header_stream, len(content)).view_planes(content)


def convert_planes(source_file: SourceFile, planes: np.ndarray, dtype: str) -> np.ndarray:
    """Return `planes` as a contiguous array of `dtype`. Raise UdcsitError for the first value that would change.

    Only a conversion from float to float may round, since no sensor has the precision that this loses.
    """
    has_stored_dtype = planes.dtype == dtype and planes.dtype.kind == "u"  # floats must still be checked for NaN
    if has_stored_dtype and planes.flags.c_contiguous and planes.flags.aligned:
        return planes
    chunks = (planes[:, rows.start : rows.stop] for rows in _split_rows(planes.shape))
    return _convert_chunks(source_file, planes.shape, chunks, dtype)


def _split_rows(frame_shape: tuple[int, ...]) -> list[range]:
    """Return the row range of each chunk of a (C, H, W) frame."""
    channel_count, height, width = frame_shape
    rows_per_chunk = max(1, _VALUES_PER_CHUNK // (channel_count * width))
    return [range(top, min(top + rows_per_chunk, height)) for top in range(0, height, rows_per_chunk)]


def _convert_chunks(
    source_file: SourceFile, frame_shape: tuple[int, ...], chunks: Iterable[np.ndarray], dtype: str
) -> np.ndarray:
    """Cast, validate and concatenate `chunks`, whose rows must be those of `_split_rows(frame_shape)`."""
    planes = allocate_pooled_array(frame_shape, dtype)
    for rows, chunk in zip(_split_rows(frame_shape), chunks, strict=True):
        with np.errstate(invalid="ignore", over="ignore"):
            cast_chunk = chunk.astype(dtype, order="K")
        is_float_conversion = planes.dtype.kind == chunk.dtype.kind == "f"
        is_valid = np.isfinite(cast_chunk) if is_float_conversion else cast_chunk == chunk
        if not is_valid.all():
            plane, y, x = map(int, np.argwhere(~is_valid)[0])
            raise source_file.make_error(_format_invalid_value(chunk[plane, y, x], rows.start + y, x, dtype))
        destination = planes[:, rows.start : rows.stop]
        channels_last = cast_chunk.transpose(1, 2, 0)
        if len(cast_chunk) > 1 and channels_last.flags.c_contiguous:
            cv2.split(channels_last, list(destination))
        else:
            destination[...] = cast_chunk
    return planes


def _format_invalid_value(value: np.number, row: int, column: int, dtype: str) -> str:
    value_text = "NaN" if np.isnan(value) else f"{value}"
    message = f"it holds {value_text} at row {row}, column {column}, which {dtype} cannot store as a pixel"
    if dtype == "uint16" and np.isfinite(value):
        message += "; --dtype float32 stores such values"
    return message
