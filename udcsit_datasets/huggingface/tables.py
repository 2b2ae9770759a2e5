"""Construction of `datasets.Dataset` objects on memory-mapped shards, without copying pixels."""

from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
from datasets.fingerprint import get_temporary_cache_files_directory
from datasets.table import ConcatenationTable, InMemoryTable, MemoryMappedTable, concat_tables

from ..format.ids import compute_dataset_fingerprint
from ..format.manifest import PREVIEW_CONFIG
from ..format.provenance import Provenance
from ..io.revisions import Revision, parse_split_expression
from ..io.shards import map_shard
from .features import create_features
from .formats import STORED_TYPES_FORMAT


def open_dataset(revision: Revision, config: str, split: str) -> datasets.Dataset:
    """Return the rows that the expression `split` selects, such as "train[:10%]+validation"."""
    parts = []
    for split_name, rows in parse_split_expression(revision.manifest, split):
        part = _map_split(revision, config, split_name)
        if len(rows) != len(part):
            part = part.select(rows, keep_in_memory=True)
        parts.append(part)
    dataset = datasets.concatenate_datasets(parts) if len(parts) > 1 else parts[0]
    if config != PREVIEW_CONFIG:
        # `save_to_disk` records `dtype=None`, so that upstream's formatter keeps the stored dtype too.
        dataset.set_format(STORED_TYPES_FORMAT, dtype=None)
    return dataset


def add_flag_column(dataset: datasets.Dataset, name: str, value: bool, split: str) -> datasets.Dataset:
    """Return `dataset` as the split named `split`, unformatted, with a bool column that has `value` in every row.

    `Dataset.add_column` would copy the pixels of a dataset that was filtered or shuffled.
    """
    column = InMemoryTable.from_pydict({name: np.full(dataset.data.num_rows, value)})
    info = dataset.info.copy()
    info.features[name] = datasets.Value("bool")
    return datasets.Dataset(
        concat_tables([dataset.data, column], axis=1),
        info=info,
        split=datasets.NamedSplit(split),
        indices_table=dataset._indices,
        fingerprint=compute_dataset_fingerprint(dataset._fingerprint, name),
    )


def _map_split(revision: Revision, config: str, split_name: str) -> datasets.Dataset:
    """Fetch and memory-map all shards of one split."""
    shards = revision.manifest.get_split(split_name).get_shards(config)
    directory = revision.fetch_shards(shards)
    shard_tables = []
    for shard in shards:
        arrow_table = map_shard(directory, shard)
        link = _link_into_cache(directory / shard.path, revision.cache_dir)
        shard_tables.append(MemoryMappedTable(arrow_table, str(link)))
    table = ConcatenationTable.from_blocks(shard_tables)
    provenance = Provenance.from_manifest(revision.manifest, **{split_name: table.table})
    info = datasets.DatasetInfo(
        description=str(provenance),
        license=revision.manifest.license,
        features=create_features(shard_tables[0].schema),
    )
    return datasets.Dataset(
        table,
        info=info,
        split=datasets.NamedSplit(split_name),
        fingerprint=compute_dataset_fingerprint(*(shard.sha256 for shard in shards)),
    )


def _link_into_cache(shard_path: Path, cache_directory: Path | None) -> Path:
    """Return a symbolic link to a shard, in `cache_directory` or else in the cache of `datasets`.

    `shuffle`, `filter` and `map` write their results beside a dataset's files, and therefore beside this link.
    """
    try:
        return _create_link(shard_path, cache_directory or datasets.config.HF_DATASETS_CACHE)
    except OSError:  # For example, in a container whose home directory is read-only.
        return _create_link(shard_path, get_temporary_cache_files_directory())


def _create_link(shard_path: Path, cache_directory: str | Path) -> Path:
    link = Path(cache_directory, "udcsit", compute_dataset_fingerprint(shard_path.parent), shard_path.name)
    link.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        link.symlink_to(shard_path)
    return link
