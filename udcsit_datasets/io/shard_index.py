"""The byte offsets of the frames in a remote shard, found by reading only the headers of its record batches.

An Arrow stream has no table of contents, so the headers are followed one by one, as far as a requested row.
"""

import asyncio
import mmap
import struct
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ..format.manifest import Shard
from ..format.schema import PIXEL_COLUMNS
from .bands import decode_band_checksums
from .block_cache import BlockCache, CacheEntry
from .remote import RemoteStore

_MESSAGE_PREFIX = struct.Struct("<Ii")
"""A marker, and the length of the message's header."""
_FIRST_READ_BYTES = 8 * 1024
"""Usually enough for a record batch's header, without its band checksums, and its `pixel_hash` column."""
_MAX_HEADER_BYTES = 2**24
_CONTENT_OFFSET_DTYPE = np.dtype("<i8")
_BUFFER_ALIGNMENT = 8
_ONLY_BLOCK = range(1)
ARROW_PARSE_ERRORS = (pa.ArrowException, OSError, EOFError, LookupError, ValueError, TypeError, AttributeError)
"""The errors that corrupt bytes cause in Arrow, and in the extension types of `datasets`."""


class CorruptShardError(Exception):
    """The bytes that the server sent are not those of the shard. Its message is the cause."""


class _Span(NamedTuple):
    start: int
    stop: int


@dataclass
class _RecordBatch:
    """The rows of a record batch, and the byte range of each Arrow buffer of its hash and pixel columns."""

    rows: range
    buffers_by_column: dict[str, list[_Span]]
    band_checksums: dict[str, np.ndarray]
    """For each plain column, those of each row."""
    compact_indices: dict[str, bytes] = field(default_factory=dict)
    """For each compact column that has been read, its bytes from the block tables to the content offsets."""

    def get_last_buffers(self, column: str, count: int) -> list[_Span]:
        buffers = self.buffers_by_column.get(column, [])
        if len(buffers) < count:
            raise CorruptShardError(f"its column {column} is missing, or has the wrong type")
        return buffers[-count:]


class ShardIndex:
    """The index of one shard, which is extended on demand. Use it only on fsspec's event loop.

    Args:
        store: The files of the revision.
        shard: The shard.
        cache: The cache for the headers.
        pixel_hashes: The `pixel_hash` of each row, which every record batch is verified against.
        reads_cache: False to fetch the headers again, because cached ones may be corrupt.
    """

    def __init__(
        self, store: RemoteStore, shard: Shard, cache: BlockCache, pixel_hashes: Sequence[str], reads_cache: bool = True
    ) -> None:
        self._store = store
        self._shard = shard
        self._cache = cache
        self._pixel_hashes = pixel_hashes
        self._reads_cache = reads_cache
        self._schema_message = b""
        self._checksum_bytes = 0
        """The size of the band checksums in the last header, which the next header probably has too."""
        self._batches: list[_RecordBatch] = []
        self._indexed_row_count = 0
        self._next_offset = 0
        self._lock = asyncio.Lock()

    async def locate_plain_frame(self, column: str, row: int, frame_bytes: int) -> tuple[int, np.ndarray | None]:
        """Return the offset of the values of a plain frame or mask, and its band checksums if the shard has them."""
        batch = await self._find_batch(row)
        (values,) = batch.get_last_buffers(column, 1)
        if not 0 <= values.stop - values.start - len(batch.rows) * frame_bytes < 64:  # Arrow may pad a buffer.
            raise CorruptShardError(f"its column {column} has the wrong size")
        index = batch.rows.index(row)
        checksums = batch.band_checksums[column][index] if column in batch.band_checksums else None
        return values.start + index * frame_bytes, checksums

    async def locate_compact_frame(self, column: str, row: int, block_table_bytes: int) -> tuple[range, bytes]:
        """Return the byte range of the Blosc2 array of a compact frame, and its block table."""
        batch = await self._find_batch(row)
        block_tables, _, content_offsets, contents = batch.get_last_buffers(column, 4)
        if column not in batch.compact_indices:
            if content_offsets.stop - block_tables.start > len(batch.rows) * block_table_bytes + _FIRST_READ_BYTES:
                raise CorruptShardError(f"the block tables of its column {column} have the wrong size")
            batch.compact_indices[column] = await self._read_range(block_tables.start, content_offsets.stop)
        content = batch.compact_indices[column]
        index = batch.rows.index(row)
        position = content_offsets.start - block_tables.start + index * _CONTENT_OFFSET_DTYPE.itemsize
        try:
            start, stop = np.frombuffer(content, _CONTENT_OFFSET_DTYPE, 2, position).tolist()
        except ValueError:
            raise CorruptShardError(f"its column {column} has too few offsets") from None
        if not 0 <= start <= stop <= contents.stop - contents.start:
            raise CorruptShardError(f"its column {column} has an offset that is out of bounds")
        block_table = content[index * block_table_bytes : (index + 1) * block_table_bytes]
        return range(contents.start + start, contents.start + stop), block_table

    async def _find_batch(self, row: int) -> _RecordBatch:
        while row >= self._indexed_row_count:
            # The lock is released after each header, so that a row does not wait for the headers of later rows.
            async with self._lock:
                if row >= self._indexed_row_count:
                    await self._index_next_message()
        return self._batches[bisect_right(self._batches, row, key=lambda batch: batch.rows.start) - 1]

    async def _index_next_message(self) -> None:
        """Read the header of the schema or of the next record batch."""
        offset = self._next_offset
        head = await self._read_range(offset, min(offset + _FIRST_READ_BYTES + self._checksum_bytes, self._shard.size))
        if len(head) < _MESSAGE_PREFIX.size:
            raise CorruptShardError(f"it has {self._indexed_row_count} rows, and should have {self._shard.rows}")
        header_stop = _MESSAGE_PREFIX.size + _MESSAGE_PREFIX.unpack_from(head)[1]
        if not _MESSAGE_PREFIX.size < header_stop <= min(_MAX_HEADER_BYTES, self._shard.size - offset):
            raise CorruptShardError(f"it has no valid header at byte {offset:,}")
        if header_stop > len(head):
            head += await self._read_range(offset + len(head), offset + header_stop)

        # Arrow parses the header in memory that has the size of the shard. It never accesses the body, so those pages
        # are never allocated, and the addresses of the batch's buffers reveal their offsets.
        # Only a stream reader returns the custom metadata, so the schema precedes the header.
        schema_bytes = len(self._schema_message)
        memory = mmap.mmap(-1, schema_bytes + self._shard.size - offset, mmap.MAP_PRIVATE)
        memory.write(self._schema_message + head)
        stream = pa.py_buffer(memory)
        reader = pa.BufferReader(stream.slice(schema_bytes))
        try:
            message = pa.ipc.read_message(reader)
            stream_reader = pa.ipc.open_stream(stream)
            if not schema_bytes:
                self._schema_message = head[: reader.tell()]
                self._next_offset = reader.tell()
                return
            arrow_batch, metadata = stream_reader.read_next_batch_with_custom_metadata()
            _verify_buffer_layout(arrow_batch, message.body)
            metadata = dict(metadata or {})
            batch = _RecordBatch(
                range(self._indexed_row_count, self._indexed_row_count + arrow_batch.num_rows),
                _locate_buffers(arrow_batch, file_address=stream.address + schema_bytes - offset),
                decode_band_checksums(metadata, arrow_batch.num_rows),
            )
        except ARROW_PARSE_ERRORS as error:
            raise CorruptShardError(f"its header at byte {offset:,} is not valid ({error})") from None
        await self._verify_pixel_hashes(batch, head, offset)
        self._batches.append(batch)
        self._checksum_bytes = sum(map(len, metadata.values()))
        self._indexed_row_count = batch.rows.stop
        self._next_offset = offset + reader.tell()

    async def _verify_pixel_hashes(self, batch: _RecordBatch, head: bytes, head_offset: int) -> None:
        """Verify that `batch` has the expected pairs. The checksums of blocks do not identify their pair."""
        expected = "".join(self._pixel_hashes[batch.rows.start : batch.rows.stop]).encode()
        start = batch.get_last_buffers("pixel_hash", 1)[0].start
        actual = head[start - head_offset :][: len(expected)]
        if len(actual) < len(expected):
            actual = await self._read_range(start, min(start + len(expected), self._shard.size))
        if actual != expected or batch.rows.stop > self._shard.rows:
            raise CorruptShardError(f"its row {batch.rows.start} is not the pair that the manifest lists")

    async def _read_range(self, start: int, stop: int) -> bytes:
        """Return a byte range from the cache, or else from the server."""
        if start >= stop:
            return b""
        entry = CacheEntry(f"{self._shard.sha256}-{start}-{stop}", np.array([0]), np.array([stop - start]))
        if self._reads_cache and (chunks := self._cache.read_blocks(entry, [_ONLY_BLOCK])):
            return bytes(chunks[0])
        content = await self._store.fetch_range(self._shard.path, self._shard.size, start, stop, is_urgent=True)
        self._cache.write_blocks(entry, {_ONLY_BLOCK: content})
        return content


def _verify_buffer_layout(batch: pa.RecordBatch, body: pa.Buffer) -> None:
    """Verify that the buffers of `batch` are consecutive and fill `body`, as Arrow writes them.

    A header has no checksum, and a corrupt offset in it would otherwise shift the pixels of a plain frame.
    """
    offset = 0
    for buffer in filter(None, batch.to_struct_array().buffers()):
        if buffer.address != body.address + offset:
            raise CorruptShardError("a header has a buffer at the wrong offset")
        offset += buffer.size + -buffer.size % _BUFFER_ALIGNMENT
    if offset != body.size:
        raise CorruptShardError("a header has the wrong length for its record batch")


def _locate_buffers(batch: pa.RecordBatch, file_address: int) -> dict[str, list[_Span]]:
    """Convert the addresses of a batch's buffers to offsets in a file that starts at `file_address`."""

    def to_span(buffer: pa.Buffer | None) -> _Span:
        if buffer is None or buffer.size == 0:
            return _Span(0, 0)
        start = buffer.address - file_address
        return _Span(start, start + buffer.size)

    columns = ["pixel_hash", *(name for name in PIXEL_COLUMNS if name in batch.schema.names)]
    return {name: list(map(to_span, batch.column(name).buffers())) for name in columns}
