"""Selection of a dataset's rows and verified access to their frames, for the commands that read pixels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from udcsit_datasets.errors import UdcsitError, validate_integers
from udcsit_datasets.format.manifest import PAIRS_CONFIG
from udcsit_datasets.io.pair_table import PairTable
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.io.shards import map_shard, map_split
from udcsit_datasets.labels import match_labels
from udcsit_datasets.scoring import Reference

from .reader import read_intact_frames

type SelectedRow = tuple[str, PairTable, int]
"""A split's name, its table, and a row index in that table."""
type SelectedRows = list[SelectedRow]


class VerifiedPairTable(PairTable):
    """A split whose frames are verified against their `pixel_hash` when they are first read."""

    def __init__(self, revision: Revision, split: str) -> None:
        split_record = revision.manifest.get_split(split)
        directory = revision.fetch_shards(split_record.shards)
        super().__init__(map_split(directory, revision.manifest, split, PAIRS_CONFIG))
        self._shard_paths = [revision.directory / shard.path for shard, _ in split_record.get_row_locations()]
        self._verified_rows: set[int] = set()

    def read_reference(self, row: int) -> Reference:
        """Verify a row's frames, and return them as a reference for scoring."""
        return Reference(self, row, read_intact_frames(self, row, self._shard_paths[row]))

    def read_frame(self, name: str, row: int) -> np.ndarray:
        """Return a row's frame from the column `name`. The first access to a row verifies all its frames."""
        if row in self._verified_rows:
            return super().read_frame(name, row)
        frames = read_intact_frames(self, row, self._shard_paths[row])
        self._verified_rows.add(row)
        return frames[name]


def read_pair_reference(revision: Revision, split: str, row: int) -> Reference:
    """Read and verify one pair as a reference for scoring. Only the shard that contains it is fetched."""
    shard, index_in_shard = revision.manifest.get_split(split).get_row_locations()[row]
    directory = revision.fetch_shards([shard])
    pairs = PairTable(map_shard(directory, shard))
    frames = read_intact_frames(pairs, index_in_shard, revision.directory / shard.path)
    return Reference(pairs, index_in_shard, frames)


def select_rows(revision: Revision, split: str | None = None, where: Mapping[str, Any] | None = None) -> SelectedRows:
    """Select the rows whose labels match `where`, from `split` or, if that is None, from every split."""
    split_names = [split] if split else list(revision.manifest.splits)
    tables = {name: VerifiedPairTable(revision, name) for name in split_names}
    rows: SelectedRows = []
    for name, pairs in tables.items():
        is_match = match_labels(pairs.labels, where or {})
        rows += [(name, pairs, row) for row in np.flatnonzero(is_match).tolist()]
    return rows


def sample_rows_with_gt(rows: SelectedRows, limit: int | None = None) -> SelectedRows:
    """Return the rows that have a GT, subsampled at even intervals to at most `limit`."""
    rows_with_gt = [(split, pairs, row) for split, pairs, row in rows if pairs.has_column("gt")]
    if not rows_with_gt:
        raise UdcsitError("none of the selected pairs has a GT; choose a dataset or split that has GT frames")
    validate_integers(1, limit=limit)
    row_count = len(rows_with_gt)
    sample_size = row_count if limit is None else min(limit, row_count)
    indices = np.linspace(0, row_count - 1, sample_size).astype(int)
    return [rows_with_gt[index] for index in indices]
