"""Lossless compression of frames, in square blocks that can be decompressed independently.

A compact frame is a standard Blosc2 array with one chunk per block, and a block table with each chunk's byte range and
checksum. A window is therefore read from its own blocks only, and corrupt bytes are never passed to Blosc2.
"""

import math
import os
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ContextDecorator, ExitStack, contextmanager
from itertools import accumulate, chain, groupby, product
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from ..errors import UdcsitError
from ..format.schema import MAX_FRAME_VALUES, is_compact
from .resources import allocate_pooled_array, prefetch_array
from .shards import create_corrupt_shard_error, find_shard

_BLOCK_SIZE = 64
"""The height and width of a block, which includes every plane.

Smaller blocks compress worse, and larger blocks decompress more pixels than a patch needs.
"""
_MAX_UNPOOLED_BLOCKS = 100
"""`malloc` reuses small allocations too and, unlike the pool, keeps the GIL, which threads would contend for."""
_DTYPES = ("uint8", "uint16", "float16", "float32")
_BLOCK_TABLE_DTYPE = np.dtype([("start", "<u4"), ("stop", "<u4"), ("checksum", "<u8")])

# The layout of a Blosc2 chunk's header.
_HEADER_LENGTH = 32
_FLAGS_OFFSET = 2
_UNCOMPRESSED_FLAG = 0b10
_SIZES_OFFSET = 4
_SIZES = struct.Struct("<3I")
"""The chunk's decompressed size, the size of its Blosc2 blocks, and its compressed size."""
_OUTER_SIZES = struct.Struct("<4xI4xI")
"""The chunk's decompressed size and its compressed size."""
_PARAMETERS = struct.Struct("<12s4x16s")
"""The header without the compressed size."""
_FILTER_IDS = slice(16, 22)
_DELTA_FILTER_ID = 3
"""This filter encodes each block relative to the chunk's first block."""


class _SharedContext(ContextDecorator):
    """A reference-counted context: the first thread to enter applies it, and the last thread to exit reverts it."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[None]]) -> None:
        self._create_context = create_context
        self._exit_stack = ExitStack()
        self._reference_count = 0
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)  # Another thread may hold the lock during a fork.

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if self._reference_count == 0:
                self._exit_stack.enter_context(self._create_context())
            self._reference_count += 1

    def __exit__(self, *exception_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if self._reference_count == 0:
                self._exit_stack.close()


@contextmanager
def _enable_gil_release() -> Iterator[None]:
    """Make Blosc2 release the GIL, so that threads run in parallel. It has only a process-wide setting for this."""
    import blosc2

    previous_setting = blosc2.set_releasegil(True)
    try:
        yield
    finally:
        blosc2.set_releasegil(previous_setting)


@contextmanager
def _hide_blosc_variables() -> Iterator[None]:
    """Hide the BLOSC_* and BTUNE_* environment variables from the C library, without modifying `os.environ`.

    They override explicit compression parameters, and Blosc2 has no option to ignore them.
    """
    names = [name for name in os.environ if name.startswith(("BLOSC_", "BTUNE_"))]
    for name in names:
        os.unsetenv(name)
    try:
        yield
    finally:
        for name in os.environ.keys() & names:
            os.putenv(name, os.environ[name])


_GIL_RELEASE = _SharedContext(_enable_gil_release)
_ENVIRONMENT_GUARD = _SharedContext(_hide_blosc_variables)


@_ENVIRONMENT_GUARD
def compress_frame(frame: np.ndarray) -> dict[str, Any]:
    """Compress a (C, H, W) frame to the value of a compact column."""
    import blosc2

    block_shape = (len(frame), _BLOCK_SIZE, _BLOCK_SIZE)
    parameters: dict[str, Any] = {
        "codec": blosc2.Codec.ZSTD,
        "clevel": 1,
        "filters": [blosc2.Filter.SHUFFLE, blosc2.Filter.BYTEDELTA],
        "filters_meta": [0, frame.itemsize],
        "typesize": frame.itemsize,
        "blocksize": math.prod(block_shape) * frame.itemsize,
        "nthreads": 1,
    }
    array = blosc2.zeros(
        frame.shape, frame.dtype, chunks=block_shape, blocks=block_shape, cparams=parameters, dparams={"nthreads": 1}
    )
    chunks: list[bytes] = []
    with _GIL_RELEASE:
        for block_index, block in enumerate(_split_into_blocks(frame)):
            chunk = b""  # Blosc2 stores no chunk for a block of zeros.
            if block.view(np.uint8).max():
                chunk = blosc2.compress2(block, **parameters)
                array.schunk.update_chunk(block_index, chunk)
            chunks.append(chunk)
    content = array.to_cframe()
    seed = _compute_checksum_seed(frame.shape, frame.dtype.name)
    block_table = _build_block_table(content, chunks, seed)
    return {"shape": list(frame.shape), "dtype": frame.dtype.name, "blocks": block_table, "blosc2": content}


def _split_into_blocks(frame: np.ndarray) -> Iterator[np.ndarray]:
    """Yield a copy of each block in row-major order, padded with zeros at the frame's edges."""
    plane_count, height, width = frame.shape
    for top, left in product(range(0, height, _BLOCK_SIZE), range(0, width, _BLOCK_SIZE)):
        window = frame[:, top : top + _BLOCK_SIZE, left : left + _BLOCK_SIZE]
        block = np.zeros((plane_count, _BLOCK_SIZE, _BLOCK_SIZE), frame.dtype)
        block[:, : window.shape[1], : window.shape[2]] = window
        yield block


def _build_block_table(content: bytes, chunks: list[bytes], seed: int) -> bytes:
    """Serialize each chunk's byte range in `content` and its checksum."""
    entries = []
    stop = 0
    for block_index, chunk in enumerate(chunks):
        start = content.index(chunk, stop)
        stop = start + len(chunk)
        entries.append((start, stop, xxhash.xxh3_64_intdigest(chunk, seed + block_index)))
    return np.array(entries, _BLOCK_TABLE_DTYPE).tobytes()


def _compute_checksum_seed(shape: tuple[int, ...], dtype: str) -> int:
    """Return the seed of block 0. Each block adds its index, so a checksum also covers the shape, dtype and index."""
    return xxhash.xxh32_intdigest(f"{shape}{dtype}".encode())


def compute_block_table_bytes(shape: tuple[int, ...]) -> int:
    """Return the size of the block table of a (C, H, W) frame."""
    return math.ceil(shape[1] / _BLOCK_SIZE) * math.ceil(shape[2] / _BLOCK_SIZE) * _BLOCK_TABLE_DTYPE.itemsize


class CompactLayout(ABC):
    """The blocks of a compact frame, apart from their bytes. `rows` and `columns` are a window's ranges of pixels.

    Attributes:
        starts: The offset of each block's chunk in the frame's Blosc2 array.
        stops: The end of each block's chunk.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, block_table: np.ndarray) -> None:
        if len(shape) != 3 or min(shape) < 1 or math.prod(shape) > MAX_FRAME_VALUES or shape[0] > 4:
            raise self._create_corruption_error(f"declares the invalid shape {shape}")
        if len(block_table) != compute_block_table_bytes(shape) or dtype not in _DTYPES:
            raise self._create_corruption_error(
                f"declares the dtype {dtype!r} and the shape {shape}, which do not match its blocks"
            )
        self.shape = shape
        self.dtype = np.dtype(dtype)
        entries = block_table.view(_BLOCK_TABLE_DTYPE)
        self.starts = entries["start"]
        self.stops = entries["stop"]
        self._checksums = entries["checksum"]
        self._blocks_per_row = math.ceil(shape[2] / _BLOCK_SIZE)
        self._block_bytes = shape[0] * _BLOCK_SIZE * _BLOCK_SIZE * self.dtype.itemsize
        self._checksum_seed = _compute_checksum_seed(shape, dtype)

    def list_block_runs(self, rows: range, columns: range) -> list[range]:
        """Return the block indices of each row of blocks that a window overlaps."""
        block_columns = _get_block_range(columns)
        row_starts = (block_row * self._blocks_per_row for block_row in _get_block_range(rows))
        return [range(row_start + block_columns.start, row_start + block_columns.stop) for row_start in row_starts]

    def verify_chunks(self, block_indices: Sequence[int], chunks: Sequence[memoryview]) -> None:
        """Raise an error unless `chunks` match the checksums of their blocks, and declare the right sizes."""
        checksums = self._checksums[block_indices].tolist()
        seed = self._checksum_seed
        block_bytes = self._block_bytes
        compute_checksum = xxhash.xxh3_64_intdigest
        read_sizes = _OUTER_SIZES.unpack_from
        for block_index, chunk, checksum in zip(block_indices, chunks, checksums, strict=True):
            if compute_checksum(chunk, seed + block_index) != checksum:
                raise self._create_corruption_error(f"does not match the checksum of block {block_index}")
            length = len(chunk)
            if length and (length < _HEADER_LENGTH or read_sizes(chunk) != (block_bytes, length)):
                raise self._create_corruption_error(f"declares the wrong size for block {block_index}")

    def decode_window(self, rows: range, columns: range, chunks: Sequence[memoryview]) -> np.ndarray:
        """Decompress a window from the verified chunks of the blocks that it overlaps, in row-major order."""
        plane_count = self.shape[0]
        grid_height = len(_get_block_range(rows))
        grid_width = len(_get_block_range(columns))
        shape = (2, grid_height, grid_width, plane_count, _BLOCK_SIZE, _BLOCK_SIZE)
        allocate_array = allocate_pooled_array if len(chunks) > _MAX_UNPOOLED_BLOCKS else np.empty
        blocks, pixels = allocate_array(shape, self.dtype)
        try:
            _decompress_chunks(chunks, blocks.reshape(-1, plane_count, _BLOCK_SIZE, _BLOCK_SIZE))
        except (RuntimeError, ValueError):
            raise self._create_corruption_error("cannot be decompressed") from None
        pixels = pixels.reshape(plane_count, grid_height * _BLOCK_SIZE, grid_width * _BLOCK_SIZE)
        # Copying each row of a block as one element is faster than copying its values.
        row_dtype = np.dtype((np.void, _BLOCK_SIZE * self.dtype.itemsize))
        pixel_rows = pixels.view(row_dtype).reshape(plane_count, grid_height, _BLOCK_SIZE, grid_width)
        pixel_rows[...] = blocks.view(row_dtype)[..., 0].transpose(2, 0, 3, 1)
        top = rows.start % _BLOCK_SIZE
        left = columns.start % _BLOCK_SIZE
        return pixels[:, top : top + len(rows), left : left + len(columns)]

    @abstractmethod
    def _create_corruption_error(self, cause: str) -> Exception:
        """Create the error for a frame that is corrupt. `cause` is a verb phrase whose subject is the frame."""


class CompactFrame(CompactLayout):
    """A compressed (C, H, W) array. `frame[..., rows, columns]` decompresses a window, and `np.asarray` all of it.

    Args:
        value: The value of a compact column.
        shard_locations: The shards or dataset directories to search for `value`, so that an error can name its shard.
    """

    ndim = 3

    def __init__(self, value: Mapping[str, Any], shard_locations: Sequence[str] = ()) -> None:
        self._content = np.frombuffer(value["blosc2"], np.uint8)
        self._block_table = np.frombuffer(value["blocks"], np.uint8)
        self._shard_locations = shard_locations
        super().__init__(tuple(map(int, value["shape"])), value["dtype"], self._block_table)

    @classmethod
    def from_arrow(cls, column: pa.StructArray, row: int, shard_locations: Sequence[str] = ()) -> "CompactFrame":
        """Wrap one row of a compact column, without copying it or reading any block."""
        block_table = _get_bytes_view(column.field("blocks"), row)
        prefetch_array(block_table)  # A page fault on it would trigger megabytes of read-ahead.
        value = {
            "shape": column.field("shape")[row].as_py(),
            "dtype": _get_bytes_view(column.field("dtype"), row).tobytes().decode(errors="replace"),
            "blocks": block_table,
            "blosc2": _get_bytes_view(column.field("blosc2"), row),
        }
        return cls(value, shard_locations)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.ascontiguousarray(self[..., :, :], dtype)

    def __getitem__(self, key: tuple[Any, slice, slice]) -> np.ndarray:
        rows = range(self.shape[1])[key[1]]
        columns = range(self.shape[2])[key[2]]
        return self.decode_window(rows, columns, self._read_chunks(rows, columns))

    def verify_checksums(self) -> None:
        """Raise UdcsitError if any block is corrupt, without decompressing it."""
        self._read_chunks(range(self.shape[1]), range(self.shape[2]))

    def prefetch_window(self, rows: slice, columns: slice) -> None:
        """Start reading a window's blocks from the disk, without waiting for them."""
        _, height, width = self.shape
        for run in self.list_block_runs(range(height)[rows], range(width)[columns]):
            prefetch_array(self._content[self.starts[run.start] : self.stops[run.stop - 1]])

    def _read_chunks(self, rows: range, columns: range) -> list[memoryview]:
        """Return the verified chunks of the blocks that a window overlaps, in row-major order."""
        block_indices = list(chain.from_iterable(self.list_block_runs(rows, columns)))
        starts = self.starts[block_indices].tolist()
        stops = self.stops[block_indices].tolist()
        content = self._content.data
        chunks = [content[start:stop] for start, stop in zip(starts, stops, strict=True)]
        self.verify_chunks(block_indices, chunks)
        return chunks

    def _create_corruption_error(self, cause: str) -> UdcsitError:
        path = find_shard(self._shard_locations, self._is_stored_in)
        return create_corrupt_shard_error(path, f"a compact frame {cause}")

    def _is_stored_in(self, table: pa.Table) -> bool:
        """Return whether any compact column of `table` has a row with exactly this frame's bytes."""
        compact_columns = [column for column in table.itercolumns() if is_compact(column.type)]
        return any(
            np.array_equal(_get_bytes_view(array.field("blocks"), row), self._block_table)
            and np.array_equal(_get_bytes_view(array.field("blosc2"), row), self._content)
            for column in compact_columns
            for array in column.iterchunks()
            for row in range(len(array))
        )


def _get_bytes_view(column: pa.Array, row: int) -> np.ndarray:
    """Return one value of a binary or string column as a uint8 view. An Arrow scalar would be a copy."""
    _, offset_buffer, data_buffer = column.buffers()
    is_large = pa.types.is_large_binary(column.type) or pa.types.is_large_string(column.type)
    offsets = np.frombuffer(offset_buffer, np.int64 if is_large else np.int32)
    index = column.offset + row
    start, stop = offsets[index : index + 2]
    return np.frombuffer(data_buffer, np.uint8)[start:stop]


def _get_block_range(pixel_range: range) -> range:
    """Return the indices of the blocks that `pixel_range` overlaps along one axis."""
    return range(pixel_range.start // _BLOCK_SIZE, math.ceil(pixel_range.stop / _BLOCK_SIZE))


def _decompress_chunks(chunks: Sequence[memoryview], blocks: np.ndarray) -> None:
    """Decompress each chunk into the corresponding item of `blocks`.

    Consecutive chunks with the same parameters are decompressed in one call, since threads would contend for the GIL
    after every call.
    """
    import blosc2

    chunk_parameters = [_PARAMETERS.unpack_from(chunk) if chunk else None for chunk in chunks]
    start = 0
    with _GIL_RELEASE:
        for parameters, parameter_group in groupby(chunk_parameters):
            group = chunks[start : start + len(list(parameter_group))]
            output_blocks = blocks[start : start + len(group)]
            start += len(group)
            if not parameters:  # An empty chunk is a block of zeros.
                output_blocks.fill(0)
            elif _can_concatenate(group[0]):
                blosc2.decompress2(_concatenate_chunks(group, output_blocks[0].nbytes), output_blocks, nthreads=1)
            else:
                for chunk, output_block in zip(group, output_blocks, strict=True):
                    blosc2.decompress2(chunk, output_block, nthreads=1)


def _can_concatenate(chunk: memoryview) -> bool:
    """Return whether the chunk is one compressed block that decompresses identically at any index of a longer chunk."""
    decompressed_size, block_bytes, _ = _SIZES.unpack_from(chunk, _SIZES_OFFSET)
    is_uncompressed = chunk[_FLAGS_OFFSET] & _UNCOMPRESSED_FLAG
    return block_bytes == decompressed_size and not is_uncompressed and _DELTA_FILTER_ID not in chunk[_FILTER_IDS]


def _concatenate_chunks(chunks: Sequence[memoryview], block_bytes: int) -> bytes:
    """Join chunks of one block each into one chunk: a header, a uint32 offset for each block, and the blocks.

    The offsets skip each chunk's own header and offset, which is faster than removing them.
    """
    first_chunk_offset = _HEADER_LENGTH + 4 * len(chunks)
    skipped_bytes = _HEADER_LENGTH + 4
    *offsets, end_offset = accumulate(map(len, chunks), initial=first_chunk_offset + skipped_bytes)
    header = bytearray(chunks[0][:_HEADER_LENGTH])
    _SIZES.pack_into(header, _SIZES_OFFSET, block_bytes * len(chunks), block_bytes, end_offset - skipped_bytes)
    return b"".join([header, struct.pack(f"<{len(chunks)}I", *offsets), *chunks])
