"""Conversion of a `ds` argument to a `PairTable`: a path, URL or Hub repo, a split from `datasets`, or a dict of those.

A path, URL or repo is opened without importing `datasets`.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from udcsit_datasets.errors import UdcsitError, validate_choice, validate_minimum, validate_type
from udcsit_datasets.format.encoding import Encoding
from udcsit_datasets.format.manifest import ANNOTATIONS_CONFIG, PAIRS_CONFIG
from udcsit_datasets.format.provenance import Provenance, compute_split_digest
from udcsit_datasets.format.schema import MAP_COLUMNS, PIXEL_COLUMNS
from udcsit_datasets.image.bayer import BayerCell
from udcsit_datasets.io.block_cache import BlockCache
from udcsit_datasets.io.downloads import get_cache_directory
from udcsit_datasets.io.files import expand_path
from udcsit_datasets.io.integrity import validate_frame_metadata, verify_sampled_rows
from udcsit_datasets.io.pair_table import AS_PLANES_COLUMN, PairTable, to_arrow_table
from udcsit_datasets.io.revisions import Revision, StorageOptions, open_revision, parse_split_expression
from udcsit_datasets.io.shards import SharedFileLock, map_split
from udcsit_datasets.labels import LABELS

from .symmetry import IDENTITY, compute_plane_sources

if TYPE_CHECKING:
    import datasets

type Data = str | Path | datasets.Dataset | datasets.DatasetDict

SOURCE_COLUMN = "source"
"""The column of `MixedPairs` that has the name of each pair's dataset."""


@dataclass(frozen=True)
class RemoteOptions:
    """The options of `patch_loader` that determine how a URL or a Hub repo is read."""

    streaming: bool | None = None
    storage_options: StorageOptions = field(default=None, repr=False)
    cache_dir: str | Path | None = None
    max_cache_bytes: int | None = None

    def __post_init__(self) -> None:
        validate_choice("streaming", self.streaming, (True, False, None))
        if self.max_cache_bytes is not None:
            validate_type("max_cache_bytes", self.max_cache_bytes, int | float, "a number of bytes")
            validate_minimum(0, max_cache_bytes=self.max_cache_bytes)

    def open_revision(self, location: str | Path, revision: str | None) -> Revision:
        """Open the revision at `location`."""
        cache_directory = expand_path(self.cache_dir).resolve() if self.cache_dir else None
        return open_revision(location, revision or None, cache_directory, self.storage_options)

    def is_streamed(self, revision: Revision) -> bool:
        """Return whether the frames of `revision` are read by byte ranges, instead of being downloaded."""
        if self.streaming is None:
            return revision.store is not None
        return self.streaming and revision.is_remote


_DEFAULT_REMOTE_OPTIONS = RemoteOptions()


class DatasetPairs(PairTable):
    """The pairs of one dataset. Unpickling reopens their files, so no pixels are copied to another process."""

    def __init__(
        self,
        table: pa.Table,
        provenances: list[Provenance],
        reopen_call: tuple[Callable[..., Any], tuple[Any, ...]],
        remote_frames: Mapping[str, Sequence[Any]] | None = None,
    ) -> None:
        super().__init__(table, remote_frames)
        self.provenances = provenances
        self._reopen_call = reopen_call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reopen_call

    def find_identical_split(self) -> str | None:
        """Return the name of the split that has exactly these ids, hashes, levels and labels, or None."""
        if len({provenance.revision for provenance in self.provenances}) != 1:
            return None
        content_hash = compute_split_digest(self.table)
        for provenance in self.provenances:
            for split, split_hash in provenance.contents.items():
                if split_hash == content_hash:
                    return split
        return None


class MixedPairs(PairTable):
    """The concatenated pairs of several named datasets.

    If any dataset has Bayer planes, RGB frames are sampled as a Bayer sensor would sample them, and all frames are
    converted to the Bayer cell of the first such dataset.
    """

    def __init__(self, pairs_by_source: Mapping[str, PairTable]) -> None:
        _validate_mixable(pairs_by_source)
        self._original_pairs_by_source = dict(pairs_by_source)
        self._pairs_by_source = dict(pairs_by_source)
        self._bayer_cell: BayerCell = ()
        if bayer_datasets := [pairs for pairs in pairs_by_source.values() if _has_bayer_planes(pairs)]:
            self._bayer_cell = bayer_datasets[0].encodings[0].bayer_cell
            self._pairs_by_source = {source: _to_bayer_planes(pairs) for source, pairs in pairs_by_source.items()}
        self._source_rows = [(pairs, row) for pairs in self._pairs_by_source.values() for row in range(len(pairs))]
        self.ids = [pairs.ids[row] for pairs, row in self._source_rows]
        self.shapes = [pairs.shapes[row] for pairs, row in self._source_rows]
        self.labels = {
            name: np.concatenate([pairs.labels[name] for pairs in pairs_by_source.values()]) for name in LABELS
        }
        self.dtype = np.result_type(*(pairs.dtype for pairs in pairs_by_source.values()))
        self.is_compact = any(pairs.is_compact for pairs in pairs_by_source.values())
        self.is_remote = any(pairs.is_remote for pairs in pairs_by_source.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return MixedPairs, (self._original_pairs_by_source,)

    def __len__(self) -> int:
        return len(self._source_rows)

    @cached_property
    def encodings(self) -> list[Encoding]:
        """The encoding of each row after conversion to the common Bayer cell."""
        return [_convert_encoding(pairs.encodings[row], self._bayer_cell) for pairs, row in self._source_rows]

    @property
    def column_names(self) -> list[str]:
        """`source` and the columns of every dataset. A map column is included only if all datasets have it."""
        name_lists = [pairs.column_names for pairs in self._pairs_by_source.values()]
        all_names = dict.fromkeys(name for names in name_lists for name in names)
        incomplete_maps = {name for name in MAP_COLUMNS if any(name not in names for names in name_lists)}
        return [SOURCE_COLUMN, *(name for name in all_names if name not in incomplete_maps)]

    def has_column(self, name: str) -> bool:
        """Return whether every row of every dataset has a value in column `name`."""
        return all(pairs.has_column(name) for pairs in self._pairs_by_source.values())

    def get_values(self, name: str) -> list[Any]:
        """Return the values of a metadata column, with None for the pairs of a dataset that lacks it."""
        validate_choice(
            "column", name, [column for column in self.column_names if column not in (*PIXEL_COLUMNS, *MAP_COLUMNS)]
        )
        column_values: list[Any] = []
        for source, pairs in self._pairs_by_source.items():
            if name == SOURCE_COLUMN:
                column_values += [source] * len(pairs)
            elif name in pairs.column_names:
                column_values += pairs.get_values(name)
            else:
                column_values += [None] * len(pairs)
        return column_values

    def get_maps(self, row: int) -> tuple[Any, ...]:
        """Return one array for each of `MAP_COLUMNS`, or None where `row` has none."""
        pairs, source_row = self._source_rows[row]
        return pairs.get_maps(source_row)

    def prefetch_window(
        self, name: str, row: int, top: int, left: int, height: int, width: int, margin: int = 0
    ) -> Future[Any] | None:
        """Start reading a window of column `name`, with the margin that its conversion needs."""
        pairs, source_row = self._source_rows[row]
        if name != "mask" and pairs.encodings[source_row].bayer_cell != self._bayer_cell:
            margin += 1
        return pairs.prefetch_window(name, source_row, top, left, height, width, margin)

    def read_window(self, name: str, row: int, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Read a window of column `name`, converted to the common Bayer cell."""
        pairs, source_row = self._source_rows[row]
        source_cell = pairs.encodings[source_row].bayer_cell
        if name == "mask" or source_cell == self._bayer_cell:
            return pairs.read_window(name, source_row, top, left, height, width)
        padded_planes = pairs.read_window_with_margin(name, source_row, top, left, height, width)
        plane_sources = compute_plane_sources(source_cell, IDENTITY, self._bayer_cell)
        return np.stack([padded_planes[plane, 1 + dy :, 1 + dx :][:height, :width] for plane, dy, dx in plane_sources])


def open_pairs(
    ds: Any,
    split: str | None = None,
    revision: str | None = None,
    default_split: str = "train",
    remote_options: RemoteOptions = _DEFAULT_REMOTE_OPTIONS,
) -> DatasetPairs | MixedPairs:
    """Open one split of `ds` for random access. Raise UdcsitError if `ds` is a stream."""
    pairs = open_pairs_or_stream(ds, split, revision, default_split, remote_options)
    if is_stream(pairs):
        raise UdcsitError("ds is a stream, but random access is required; load the dataset without streaming=True")
    return pairs


def open_pairs_or_stream(
    ds: Any, split: str | None, revision: str | None, default_split: str, remote_options: RemoteOptions
) -> Any:
    """Open one split of `ds` as a `PairTable`. A stream is returned as an `IterableDataset`."""
    if isinstance(ds, str | Path):
        return _open_revision_split(remote_options.open_revision(ds, revision), split or default_split, remote_options)
    if isinstance(ds, Mapping) and not _is_huggingface_dataset(ds):
        return _open_mixed_pairs(ds, split, revision, default_split, remote_options)
    if isinstance(ds, dict) and split:
        validate_choice("split", split, ds)
        ds = ds[split]
        split = None
    elif isinstance(ds, dict):
        raise UdcsitError(f"ds has several splits; pass one split, such as ds[{default_split!r}]")
    for parameter, value in (("split", split), ("revision", revision)):
        if value:
            raise UdcsitError(
                f"{parameter}={value!r} is not valid when ds is of type {type(ds).__name__}; "
                f"pass a path, or omit {parameter}"
            )
    if isinstance(ds, PairTable) or is_stream(ds):
        return ds
    if not _is_huggingface_dataset(ds):
        raise UdcsitError(
            f"ds must be a directory, a URL, a Hub repo or a split from `load_dataset`; got type {type(ds).__name__}"
        )
    pairs = _open_huggingface_dataset(ds)
    if not _is_backed_by_built_shards(ds):
        verify_sampled_rows(pairs)
    return pairs


def is_stream(ds: Any) -> bool:
    """Return whether `ds` is an `IterableDataset`."""
    return _is_huggingface_dataset(ds) and not hasattr(ds, "__len__")


def _is_huggingface_dataset(ds: Any) -> bool:
    """Return whether `ds` is a dataset or dataset dict from `datasets`, without importing that package."""
    return hasattr(ds, "with_format")


def _is_backed_by_built_shards(dataset: Any) -> bool:
    """Return whether all frames are mapped through the symlinks of `load_dataset`, so no `map` has changed them."""
    block_rows = getattr(dataset.data, "blocks", [[dataset.data]])
    frame_blocks = [block for blocks in block_rows for block in blocks if {"lq", "gt"} & set(block.column_names)]
    return all(Path(getattr(block, "path", "")).is_symlink() for block in frame_blocks)


def _open_revision_split(revision: Revision, split: str, remote_options: RemoteOptions) -> DatasetPairs:
    """Open the rows that a split expression such as "train[:10%]" selects."""
    is_streamed = remote_options.is_streamed(revision)
    config = ANNOTATIONS_CONFIG if is_streamed else PAIRS_CONFIG
    split_tables = {}
    selected_tables = []
    remote_frames: dict[str, list[Any]] = {}
    for name, rows in parse_split_expression(revision.manifest, split):
        directory = revision.fetch_shards(revision.manifest.get_split(name).get_shards(config))
        split_tables[name] = map_split(directory, revision.manifest, name, config)
        selected_tables.append(split_tables[name].slice(rows.start, len(rows)))
        if is_streamed:
            for column, frames in _open_remote_frames(revision, name, split_tables[name], remote_options).items():
                remote_frames.setdefault(column, []).extend(frames[rows.start : rows.stop])
    table = pa.concat_tables(selected_tables)
    if len(table) == 0:
        raise UdcsitError(f"split={split!r} has no pairs; choose another split or a larger slice")
    provenance = Provenance.from_manifest(revision.manifest, **split_tables)
    reopen_arguments = replace(revision, file_locks=None), split, remote_options
    return DatasetPairs(table, [provenance], (_open_revision_split, reopen_arguments), remote_frames)


def _open_remote_frames(
    revision: Revision, split_name: str, annotations: pa.Table, remote_options: RemoteOptions
) -> Mapping[str, Sequence[Any]]:
    from udcsit_datasets.io.remote_frames import open_remote_frames

    cache = BlockCache(get_cache_directory(revision.cache_dir) / "blocks", remote_options.max_cache_bytes)
    return open_remote_frames(revision.open_store(), revision.manifest.get_split(split_name), annotations, cache)


def _open_huggingface_dataset(dataset: Any, file_lock: SharedFileLock | None = None) -> DatasetPairs:
    """Wrap a `datasets.Dataset`, and lock its files so that a rebuild does not delete them."""
    table = to_arrow_table(dataset)
    if file_lock is None:
        file_lock = SharedFileLock(Path(cache_file["filename"]) for cache_file in dataset.cache_files)
    provenances = Provenance.parse_description(dataset.info.description)
    pairs = DatasetPairs(table, provenances, (_open_huggingface_dataset, (dataset, file_lock)))
    validate_frame_metadata(pairs)
    return pairs


def _open_mixed_pairs(
    datasets_by_source: Mapping[str, Any],
    split: str | None,
    revision: str | None,
    default_split: str,
    remote_options: RemoteOptions,
) -> MixedPairs:
    """Open several datasets as one. `split` and `revision` apply only to the datasets that accept them."""
    pairs_by_source: dict[str, PairTable] = {}
    for source, ds in datasets_by_source.items():
        source_split = split if isinstance(ds, str | Path | Mapping) else None
        source_revision = revision if isinstance(ds, str | Path) else None
        pairs_by_source[source] = open_pairs(ds, source_split, source_revision, default_split, remote_options)
    return MixedPairs(pairs_by_source)


def _validate_mixable(pairs_by_source: Mapping[str, PairTable]) -> None:
    """Raise UdcsitError unless the datasets are named and their samples can be in one batch."""
    if not pairs_by_source or not all(isinstance(source, str) for source in pairs_by_source):
        raise UdcsitError(
            f'ds must map names to datasets, as in {{"real": ds, "twin": twin}}; got the keys {list(pairs_by_source)}'
        )
    source_items = pairs_by_source.items()
    example_sources_by_property = {
        "has one channel": {pairs.shapes[0][0] == 1: source for source, pairs in source_items},
        "has a GT": {pairs.has_column("gt"): source for source, pairs in source_items},
        "has masks": {pairs.has_column("mask"): source for source, pairs in source_items},
    }
    for description, example_sources in example_sources_by_property.items():
        if len(example_sources) > 1:
            raise UdcsitError(
                f"in ds, {example_sources[True]!r} {description} and {example_sources[False]!r} does not, so their "
                "samples cannot be in one batch; use a separate loader for each"
            )


def _has_bayer_planes(pairs: PairTable) -> bool:
    return pairs.shapes[0][0] == 4


def _to_bayer_planes(pairs: PairTable) -> PairTable:
    """Return a view of `pairs` that reads RGB frames as Bayer planes."""
    if _has_bayer_planes(pairs):
        return pairs
    flags = pa.array(np.ones(len(pairs), bool))
    return PairTable(pairs.table.append_column(AS_PLANES_COLUMN, flags), pairs.remote_frames)


@cache
def _convert_encoding(encoding: Encoding, target_cell: BayerCell) -> Encoding:
    """Return the encoding of a frame after its planes are converted to `target_cell`."""
    if encoding.bayer_cell == target_cell:
        return encoding
    plane_sources = compute_plane_sources(encoding.bayer_cell, IDENTITY, target_cell)
    black_level = tuple(encoding.black_level[plane] for plane, _, _ in plane_sources)
    return replace(encoding, bayer_cell=target_cell, black_level=black_level)
