"""Assignment of pairs to shards, and the writer of a shard: an Arrow stream that is named after its hash."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from udcsit_datasets.format.ids import get_natural_sort_key
from udcsit_datasets.format.manifest import Shard
from udcsit_datasets.format.schema import SplitSchema, build_record_batch
from udcsit_datasets.io.bands import encode_band_checksums
from udcsit_datasets.io.files import generate_partial_path

from .hashed_file import HashedFile

_MAX_SHARD_ROWS = 32
_MAX_SHARD_BYTES = 1200 * 2**20
_TARGET_BATCH_BYTES = 16 * 2**20


def compute_rows_per_shard(schema: SplitSchema) -> int:
    """Return the maximum row count of a shard. It is a power of two, so that consecutive ids fill their shards."""
    exponent = math.floor(math.log2(_MAX_SHARD_BYTES / schema.row_bytes))
    return min(_MAX_SHARD_ROWS, 2 ** max(0, exponent))


def compute_rows_per_batch(schema: SplitSchema) -> int:
    """Return the row count of a record batch.

    It is at least 2, since the upstream loader accumulates single-row batches in memory until its arrays overflow.
    """
    return max(2, _TARGET_BATCH_BYTES // schema.row_bytes)


def group_ids_into_shards(pair_ids: Iterable[str], max_rows: int) -> list[list[str]]:
    """Group `pair_ids`, in natural order, into shards of at most `max_rows`.

    The result depends only on the ids and never on earlier builds, so a rebuild writes the same bytes as a clean build.
    A range of sorted ids is divided at the most significant bit in which their keys differ, until every range fits.
    Adding or removing an id therefore changes only its own group, which at worst divides or merges with its neighbour.
    """
    keyed_ids = sorted((_encode_sort_key(pair_id), pair_id) for pair_id in pair_ids)
    if not keyed_ids:
        return []
    key_length = max(len(key) for key, _ in keyed_ids)
    keys = [int.from_bytes(key.ljust(key_length, b"\0")) for key, _ in keyed_ids]
    groups = []
    pending_ranges = [(0, len(keys))]
    while pending_ranges:
        start, stop = pending_ranges.pop()
        if stop - start <= max_rows:
            groups.append([pair_id for _, pair_id in keyed_ids[start:stop]])
            continue
        differing_bit = (keys[start] ^ keys[stop - 1]).bit_length() - 1
        boundary_key = (keys[stop - 1] >> differing_bit) << differing_bit
        boundary = bisect_left(keys, boundary_key, start, stop)
        pending_ranges += [(boundary, stop), (start, boundary)]
    return groups


def _encode_sort_key(pair_id: str) -> bytes:
    """Encode an id as bytes whose lexicographic order is the natural order, in which 2 precedes 10."""

    def encode_part(part: str | int) -> bytes:
        if isinstance(part, str):
            return part.encode() + b"\1"
        byte_count = max(1, (part.bit_length() + 7) // 8)
        return bytes([byte_count + 1]) + part.to_bytes(byte_count)

    return b"".join(map(encode_part, get_natural_sort_key(pair_id))) + b"\0" + pair_id.encode()


class _GatheringSink:
    """The file object of an Arrow stream, which writes a column's arrays without first stacking them.

    Arrow needs a column in one buffer, and passes that buffer to `write` without reading it. The batch therefore has
    an uninitialized placeholder, which `write` recognizes by its address and replaces with the arrays.
    """

    closed = False
    """Part of the file interface that Arrow requires."""

    def __init__(self, file: HashedFile) -> None:
        self._file = file
        self._arrays_by_placeholder: dict[tuple[int, int], list[np.ndarray]] = {}

    def create_placeholder(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Return an uninitialized array that represents `np.stack(arrays)` until it is written."""
        first = arrays[0]
        if any((array.shape, array.dtype) != (first.shape, first.dtype) for array in arrays):
            raise ValueError(f"the arrays of a column must all be {first.dtype} with the shape {first.shape}")
        placeholder = np.empty((len(arrays), *first.shape), first.dtype)
        self._arrays_by_placeholder[placeholder.ctypes.data, placeholder.nbytes] = arrays
        return placeholder

    def write(self, content: bytes | pa.Buffer) -> None:
        """Write `content`, or the arrays that it represents. Only Arrow calls this method."""
        key = (content.address, content.size) if isinstance(content, pa.Buffer) else None
        if key not in self._arrays_by_placeholder:
            self._file.write(content)
            return
        for array in self._arrays_by_placeholder.pop(key):
            self._file.write(np.ascontiguousarray(array).data)

    def validate_placeholders(self) -> None:
        """Raise RuntimeError unless every placeholder was replaced."""
        if self._arrays_by_placeholder:
            raise RuntimeError(f"pyarrow {pa.__version__} copied a column's buffer, so the shard would be corrupt")


class ShardWriter:
    """A context manager that writes one shard to a temporary file, which is removed unless the shard is finalized."""

    def __init__(self, scratch_directory: Path, schema: pa.Schema) -> None:
        self._temporary_path = generate_partial_path(scratch_directory)
        self._file = HashedFile(self._temporary_path)
        self._row_count = 0
        self._schema = schema
        self._sink = _GatheringSink(self._file)
        self._stream = pa.ipc.new_stream(self._sink, schema)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary_path.unlink(missing_ok=True)
        self._file.close()

    def write_rows(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Append `rows`, whose values may be NumPy arrays, to the shard as one record batch."""
        batch = build_record_batch(rows, self._schema, self._sink.create_placeholder)
        self.write_batch(batch, encode_band_checksums(rows) or None)

    def write_batch(self, batch: pa.RecordBatch, custom_metadata: Mapping[bytes, bytes] | None = None) -> None:
        """Append a record batch to the shard."""
        self._stream.write_batch(batch, custom_metadata)
        self._sink.validate_placeholders()
        self._row_count += batch.num_rows

    def finalize_shard(self, directory: Path, path_prefix: str) -> Shard:
        """Flush the shard to the disk, move it to `<directory>/<path_prefix>-<hash>.arrow`, and return its record."""
        self._stream.close()
        sha256 = self._file.finalize()
        self._file.close()
        size = self._temporary_path.stat().st_size
        shard = Shard(path=f"{path_prefix}-{sha256[:16]}.arrow", sha256=sha256, size=size, rows=self._row_count)
        final_path = directory / shard.path
        final_path.parent.mkdir(parents=True, exist_ok=True)
        self._temporary_path.replace(final_path)
        return shard
