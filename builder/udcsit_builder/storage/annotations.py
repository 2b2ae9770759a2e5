"""Access to a stored dataset's `annotations` config, which has every column except the pixels."""

from pathlib import Path

import pyarrow as pa

from udcsit_datasets.format.manifest import Manifest
from udcsit_datasets.format.scene_column import SceneOverlap, read_scenes
from udcsit_datasets.io.revisions import Revision
from udcsit_datasets.io.shards import map_split
from udcsit_datasets.labels import count_label_groups, read_label_indices


def fetch_annotation_shards(revision: Revision) -> Path:
    """Make every split's annotation shard available locally, and return the dataset directory."""
    return revision.fetch_shards(split.annotations for split in revision.manifest.splits.values())


def read_annotation_tables(revision: Revision) -> dict[str, pa.Table]:
    """Return the annotation table of each split. No pixels are read or downloaded."""
    directory = fetch_annotation_shards(revision)
    return {split: map_split(directory, revision.manifest, split) for split in revision.manifest.splits}


def compute_scene_overlap(directory: Path, manifest: Manifest) -> SceneOverlap | None:
    """Count the scenes that occur in several splits, or return None if the dataset records no scenes."""
    return SceneOverlap.from_splits(
        {split: read_scenes(map_split(directory, manifest, split)) for split in manifest.splits}
    )


def count_labels(directory: Path, manifest: Manifest) -> dict[str, dict[str, int]]:
    """Count the pairs in each label group, as the paper's Table B.3 does, for each split and for "all"."""
    counts = {
        split: count_label_groups(read_label_indices(map_split(directory, manifest, split)))
        for split in manifest.splits
    }
    groups = next(iter(counts.values()))
    totals = {group: sum(split_counts[group] for split_counts in counts.values()) for group in groups}
    return {**counts, "all": totals}
