"""Reading a dataset for a build: every pair that it records, and those of its rows that are intact."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from udcsit_datasets.errors import UdcsitError
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.ids import compute_digest
from udcsit_datasets.format.manifest import Credit, OriginRecord, PairRecord, Shard
from udcsit_datasets.format.provenance import compute_row_digest
from udcsit_datasets.format.schema import MAP_COLUMNS, SplitSchema, get_split_schemas
from udcsit_datasets.io.integrity import read_frames_if_intact
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.io.shards import create_corrupt_shard_error, map_shard
from udcsit_datasets.labels import ANNOTATION_COLUMNS

from ..analysis import flare_maps
from ..concurrency import map_on_threads
from .integrity import diagnose_shard
from .migrate_v1 import (
    LabelsByName,
    migrate_metadata_table,
    migrate_origins,
    migrate_pair_records,
    migrate_row,
)
from .previews import build_metadata_table, create_thumbnails, encode_previews, join_metadata_table, to_metadata_row

_ROW_KEY_COLUMNS = (
    "id",
    "pixel_hash",
    "black_level",
    "white_level",
    "shift",
    "applied_shift",
    "residual",
    "confidence",
    "doubt",
)


@dataclass(frozen=True, eq=False)
class StoredShard:
    """A shard that has been written, either in a dataset or in the staging directory."""

    directory: Path
    """The directory that `shard.path` is relative to."""
    shard: Shard
    schema: SplitSchema
    metadata_table: pa.Table
    """The metadata table: the rows with a JPEG preview instead of each frame."""
    is_intact: bool = True
    has_current_maps: bool = True
    """Whether its maps and contrast are of `MAPS_VERSION`. Those of a format 1 shard never are."""
    job_keys: list[str] | None = None
    """For a staged shard, the key of the job that produced each row."""

    @property
    def split(self) -> str:
        """The name of the shard's split."""
        return self.shard.path.partition("/")[0]

    @property
    def is_reusable(self) -> bool:
        """Whether a build can keep the file. A shard with other maps is written again."""
        return self.is_intact and self.has_current_maps

    @cached_property
    def rows(self) -> list[StoredRow]:
        """The rows, without their pixels."""
        values = self.metadata_table.select([*_ROW_KEY_COLUMNS, "contrast"]).to_pylist()
        labels = self.metadata_table.select(list(ANNOTATION_COLUMNS)).to_pylist()
        keys = self.job_keys or [compute_digest([row[name] for name in _ROW_KEY_COLUMNS]) for row in values]
        return [StoredRow(self, index, *fields) for index, fields in enumerate(zip(keys, values, labels, strict=True))]


@dataclass(frozen=True, eq=False)
class StoredRow:
    """The location and the metadata of one row of a shard."""

    shard: StoredShard
    index: int
    key: str
    """Equal for rows that differ only in their labels, or in the version of their maps and contrast."""
    values: Mapping[str, Any]
    """The id, the pixel hash, the levels and the measurements."""
    labels: Mapping[str, int | str | None]
    """The label indices and the scene."""

    @cached_property
    def content_hash(self) -> str:
        """A hash of the pixels and the levels."""
        return compute_row_digest(self.values)


@dataclass(frozen=True)
class StoredDataset:
    """A dataset's pair records and shards, in the current format."""

    revision: Revision
    pair_records: list[PairRecord]
    shards: list[StoredShard]
    labels: LabelsByName
    """The labels in the intact shards, which `pair_records` may lack."""
    corrupt_shards: Collection[Shard]

    @property
    def unidentified_pair_count(self) -> int:
        """The number of pairs whose id is neither in the manifest nor in an intact shard."""
        manifest = self.revision.manifest
        row_count = sum(split.row_count for split in manifest.splits.values())
        return row_count + len(manifest.left_out) - len(self.pair_records)

    def read_origins(self, known_credits: Collection[Credit]) -> list[OriginRecord]:
        """Return the origins that `pair_records` refer to. `known_credits` are those of the known datasets."""
        return migrate_origins(self.revision.manifest, (shard.metadata_table for shard in self.shards), known_credits)


def read_intact_frames(pairs: PairTable, row_index: int, shard_path: Path) -> dict[str, np.ndarray]:
    """Return the frames of a row. Raise UdcsitError if they do not match its pixel hash."""
    if frames := read_frames_if_intact(pairs, row_index):
        return frames
    raise create_corrupt_shard_error(shard_path, f"the pixels of pair {pairs.ids[row_index]} have changed")


def read_row(shard: pa.Table, row_index: int, shard_path: Path) -> tuple[dict[str, Any], Encoding]:
    """Return every value of a row, and its encoding. Raise UdcsitError if its pixels are corrupt."""
    pairs = PairTable(shard.slice(row_index, 1))
    arrays = {name: pairs.get_column(name)[0] for name in MAP_COLUMNS if name in shard.column_names}
    arrays |= read_intact_frames(pairs, 0, shard_path)
    (metadata,) = pairs.table.drop_columns(list(arrays)).to_pylist()
    return migrate_row(metadata | arrays), pairs.encodings[0]


def open_source_dataset(revision: Revision) -> StoredDataset:
    """Open a dataset that is a source of a build. Its pixels are neither fetched nor verified until they are copied."""
    splits = revision.manifest.splits.values()
    metadata_shards = [shard for split in splits for shard in (split.annotations, split.preview)]
    directory = revision.fetch_shards(metadata_shards)
    for shard in metadata_shards:
        if corruption := diagnose_shard(directory, shard):
            raise UdcsitError(corruption)
    return open_dataset(revision, ())


def open_dataset(revision: Revision, corrupt_shards: Collection[Shard]) -> StoredDataset:
    """Open a dataset without reading any of its `corrupt_shards`."""
    shards = []
    labels = {}
    for split_name, schema in get_split_schemas(revision.manifest).items():
        split_shards, label_tables = _open_split(revision, split_name, schema, corrupt_shards)
        shards += split_shards
        for table in label_tables:
            for row in migrate_metadata_table(table).select(["id", *ANNOTATION_COLUMNS]).to_pylist():
                pair_id = row.pop("id")
                labels[split_name, pair_id] = row
    pair_records = migrate_pair_records(revision.manifest, labels)
    return StoredDataset(revision, pair_records, shards, labels, corrupt_shards)


def _open_split(
    revision: Revision, split_name: str, schema: SplitSchema, corrupt_shards: Collection[Shard]
) -> tuple[list[StoredShard], list[pa.Table]]:
    """Return the shards of a split whose metadata is available, and the tables to read its labels from."""
    directory = revision.directory
    split = revision.manifest.splits[split_name]
    has_current_maps = revision.manifest.maps_version == flare_maps.MAPS_VERSION
    metadata_shards = (split.annotations, split.preview)
    tables = [map_shard(directory, shard, lock=False) for shard in metadata_shards if shard not in corrupt_shards]
    if len(tables) < len(metadata_shards):
        intact_shards = [shard for shard in split.shards if shard not in corrupt_shards]
        metadata_tables = map_on_threads(lambda shard: _recompute_metadata(directory, shard, schema), intact_shards)
        shards = [
            StoredShard(directory, shard, schema, table, has_current_maps=has_current_maps)
            for shard, table in zip(intact_shards, metadata_tables, strict=True)
        ]
        label_tables = tables[:1] if tables else [shard.metadata_table for shard in shards]
        return shards, label_tables

    annotations, previews = tables
    metadata_table = join_metadata_table(annotations, previews)
    shards = []
    offset = 0
    for shard in split.shards:
        shard_metadata = metadata_table.slice(offset, shard.rows)
        is_intact = shard not in corrupt_shards
        shards.append(StoredShard(directory, shard, schema, shard_metadata, is_intact, has_current_maps))
        offset += shard.rows
    return shards, [annotations]


def _recompute_metadata(directory: Path, shard: Shard, schema: SplitSchema) -> pa.Table:
    """Compute the metadata table of a shard from its pixels."""
    table = map_shard(directory, shard, lock=False)
    rows = []
    for row_index in range(shard.rows):
        values, encoding = read_row(table, row_index, directory / shard.path)
        jpegs = encode_previews(create_thumbnails(values, encoding), encoding)
        rows.append(to_metadata_row(values, jpegs))
    return build_metadata_table(rows, schema)
