"""Streaming of a revision's shards as a `datasets.IterableDataset` that verifies each row."""

import hashlib
import io
from collections.abc import Iterator
from contextlib import contextmanager

import datasets
import pyarrow as pa
from datasets.builder import Key
from datasets.iterable_dataset import ArrowExamplesIterable

from ..errors import UdcsitError
from ..format.manifest import PAIRS_CONFIG, PREVIEW_CONFIG, Shard
from ..io.integrity import is_row_intact
from ..io.pair_table import PairTable
from ..io.revisions import Revision, parse_split_expression
from ..io.shard_index import ARROW_PARSE_ERRORS
from ..io.shards import create_corrupt_shard_error, map_shard
from .features import create_features
from .formats import STORED_TYPES_FORMAT


def open_stream(revision: Revision, config: str, split: str) -> datasets.IterableDataset:
    """Return a stream of the splits that the expression `split` names. It must not slice them."""
    parts = parse_split_expression(revision.manifest, split)
    if any(len(rows) < revision.manifest.get_split(name).row_count for name, rows in parts):
        raise UdcsitError(
            f"split={split!r} is not valid with streaming=True; omit the slice, and use the stream's `take` and `skip`"
        )
    shards = [shard for name, _ in parts for shard in revision.manifest.get_split(name).get_shards(config)]
    if not revision.is_remote:
        for shard in shards:  # Report a missing or truncated shard before the first row is read.
            map_shard(revision.directory, shard)
    with _open_shard(revision, shards[0]) as reader:
        features = create_features(reader.schema)
    # `datasets` shuffles and partitions the arguments that are lists. `revision` keeps the local files locked.
    tables = ArrowExamplesIterable(_generate_tables, {"shards": shards, "revision": revision, "config": config})
    info = datasets.DatasetInfo(features=features, license=revision.manifest.license)
    stream = datasets.IterableDataset(tables, info, datasets.NamedSplit(parts[0][0]))
    return stream if config == PREVIEW_CONFIG else stream.with_format(STORED_TYPES_FORMAT)


class _VerifyingReader(io.RawIOBase):
    """A remote shard whose SHA-256 is verified with its last byte, since no other checksum covers its metadata."""

    def __init__(self, revision: Revision, shard: Shard) -> None:
        self._file = revision.open_store().open_file(shard.path, shard.size)
        self._location = revision.describe_shard(shard)
        self._expected_sha256 = shard.sha256
        self._remaining_bytes = shard.size
        self._hasher = hashlib.sha256()

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        content = self._file.read(min(size, self._remaining_bytes))  # A corrupt header may declare any size.
        self._hasher.update(content)
        self._remaining_bytes -= len(content)
        if self._remaining_bytes == 0 and self._hasher.hexdigest() != self._expected_sha256:
            raise create_corrupt_shard_error(self._location, "its SHA-256 does not match the manifest")
        return content


@contextmanager
def _open_shard(revision: Revision, shard: Shard) -> Iterator[pa.RecordBatchStreamReader]:
    """Open a local or remote shard, and convert a read error into a UdcsitError that names the shard."""
    location = revision.describe_shard(shard)
    try:
        file = _VerifyingReader(revision, shard) if revision.is_remote else pa.OSFile(location)
        with file:
            yield pa.ipc.open_stream(file)
    except UdcsitError:
        raise
    except ARROW_PARSE_ERRORS as error:
        raise create_corrupt_shard_error(location, error) from None


def _generate_tables(shards: list[Shard], revision: Revision, config: str) -> Iterator[tuple[Key, pa.Table]]:
    """Yield each record batch as a table. Verify its structure and pixel hashes, and each shard's row count."""
    for shard_index, shard in enumerate(shards):
        row_count = 0
        with _open_shard(revision, shard) as reader:
            for batch_index, batch in enumerate(reader):
                batch.validate(full=True)
                table = pa.Table.from_batches([batch])
                if config == PAIRS_CONFIG:
                    _verify_pixels(PairTable(table), revision.describe_shard(shard))
                row_count += len(table)
                yield Key(shard_index, batch_index), table
        if row_count != shard.rows:
            raise create_corrupt_shard_error(
                revision.describe_shard(shard), f"it has {row_count} rows, but the manifest lists {shard.rows}"
            )


def _verify_pixels(pairs: PairTable, location: str) -> None:
    for row, pair_id in enumerate(pairs.ids):
        if not is_row_intact(pairs, row):
            raise create_corrupt_shard_error(location, f"the pixels of pair {pair_id} do not match their hash")
